"""Mixtures of experts in bf16: whole models in CUDA graphs, and the compiled update with LoRA on the experts."""

import copy

import pytest
import torch

from rollout.model.fp8_base import quantize_base, round_base
from rollout.model.policy import Policy
from tests.helpers.adapters import ON_EXPERTS, with_lora
from tests.helpers.families import family_model
from tests.helpers.gpu import BF16_GAP, RAGGED, free, mean_gap, needs_fp8, sampling_from
from tests.helpers.models import DEVICE
from tests.helpers.training import build_trainer, logged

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


@needs_fp8
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_in_fp8_the_experts_compute_as_their_rounded_weights_do(family):
    model, rows = mixture(family, active=2), 300
    round_base(Policy(rounded := copy.deepcopy(model)))
    quantize_base(Policy(model), DEVICE)
    hidden = torch.randn(rows, 128, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    routes = torch.rand(rows, 4, device=DEVICE).topk(2).indices, hidden.new_ones(rows, 2)
    results = []
    for one in (model, rounded):
        output = one.base_model.model.model.layers[0].mlp.experts(hidden, *routes)
        results.append([output, *torch.autograd.grad(output.square().sum(), hidden)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).float().norm() < 0.03 * expected.float().norm()


@pytest.mark.parametrize("quantization", [None, pytest.param("fp8", marks=needs_fp8)])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_trainer_passes_its_checks_and_stays_compiled_under_the_routers_loss(tmp_path, family, quantization):
    settings = {"use_cpu": False, "bf16": True, "torch_compile": True, "quantization": quantization}
    trainer = build_trainer(tmp_path, mixture(family, 2), router_aux_loss_coef=0.01, **settings)
    trainer.train()
    assert min(logged(trainer, "aux_loss")) > 1
    assert trainer.sampler.stats.decoder == "resident"
    assert trainer._update.scorer.layer_compiler.is_on
    assert min(logged(trainer, "grad_norm")) > 0
