"""Mixtures of experts in bf16: whole models in CUDA graphs, and the compiled update with LoRA on the experts."""

import pytest
import torch

from tests.helpers.families import family_model
from tests.helpers.gpu import BF16_GAP, RAGGED, free, mean_gap, sampling_from
from tests.helpers.models import DEVICE
from tests.helpers.training import build_trainer, logged
from tests.rollout.test_experts import ON_EXPERTS
from tests.rollout.test_resident_weights import with_lora

pytestmark = pytest.mark.gpu


def mixture(family, active):
    model = family_model(family, torch.bfloat16, num_experts_per_tok=active, max_position_embeddings=2048)
    return with_lora(model.to(DEVICE), size=0.01, **ON_EXPERTS)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "granitemoe", "mixtral", "gpt_oss"])
def test_the_decoder_agrees_with_float32(family):
    """All experts are active, so that rounding cannot change a choice."""
    model = mixture(family, active=4)
    with sampling_from(model) as sampler:
        for count in (1, 20):
            assert mean_gap(model, sampler.generate(RAGGED, free(), n=count)) < BF16_GAP


def test_a_trainer_passes_its_checks_and_stays_compiled(tmp_path):
    trainer = build_trainer(tmp_path, mixture("qwen3_moe", 2), bf16=True, torch_compile=True, router_aux_loss_coef=0.0)
    trainer.train()
    assert trainer.sampler.stats.decoder == "resident"
    assert trainer._update.scorer.layer_compiler.is_on
    assert min(logged(trainer, "grad_norm")) > 0
