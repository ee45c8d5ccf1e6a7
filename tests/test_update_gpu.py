"""The packed update in bf16, where attention is one FlashAttention call."""

from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.models import DEVICE, random_text, tiny_model
from tests.parity import half_flat, is_packed, run, scripted, worst_error
from tests.training import GAP, logged
from trainers.update.attention import Segments, _has_flash, flash_attention, plain_attention

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 256, "head_dim": 128, "max_position_embeddings": 1024}
ON_GPU = {"use_cpu": False, "max_steps": 1, "gradient_checkpointing": True}


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("query_counts", [[300, 1, 129, 64, 1], [1] * 5])
def test_flash_attention_matches_the_plain_one(window, query_counts):
    key_counts = [300, 301, 429, 64, 1]
    segments = Segments(query_counts, [np.arange(count) for count in key_counts], DEVICE)
    torch.manual_seed(0)
    *inputs, weights = (
        torch.randn(sum(counts), heads, 128, device=DEVICE).bfloat16()
        for counts, heads in ((query_counts, 6), (key_counts, 2), (key_counts, 2), (query_counts, 6))
    )
    assert _has_flash(inputs[0])
    results = []
    for attend, dtype in ((flash_attention, torch.bfloat16), (plain_attention, torch.float32)):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves, segments, 128**-0.5, window)
        results.append([output, *torch.autograd.grad(output, leaves, weights.to(dtype))])
    for found, expected in zip(*results, strict=True):
        assert (found.float() - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize(("dtype", "beta"), [(torch.bfloat16, 0), (torch.float32, 0.1)], ids=["bf16", "autocast-kl"])
def test_loss_and_gradients_are_within_trls_own_rounding(tmp_path, dtype, beta):
    """Both are measured from TRL's result in float32, on the same weights."""
    dataset = Dataset.from_dict({"prompt": [random_text(length) for length in (1, 64, 131, 301)]})
    train = partial(
        run, tmp_path, beta=beta, reward=half_flat, rollout=scripted(tools=True, longest=150),
        trainer_options={"train_dataset": dataset}, **ON_GPU,
    )  # fmt: skip

    def model(dtype):
        return lambda: tiny_model("qwen2", **SHAPE).bfloat16().to(dtype)

    exact = train(model=model(torch.float32), stock=True)
    stock = train(model=model(dtype), stock=True, bf16=True)
    ours = train(model=model(dtype), bf16=True)
    assert is_packed(ours)
    errors = [worst_error(trainer.gradients, exact.gradients) for trainer in (ours, stock)]
    losses = [logged(trainer, "loss")[0] for trainer in (ours, stock, exact)]
    print(f"gradient error, ours and TRL's: {errors}; loss, ours, TRL's and exact: {losses}")
    assert 0 < errors[0] < 1.5 * errors[1]
    assert losses[0] == pytest.approx(losses[2], rel=0.02, abs=1e-3)


def test_top_p_is_scored_over_its_support_in_a_packed_row(tmp_path):
    model = partial(tiny_model, "qwen2", dtype=torch.bfloat16, **SHAPE)
    settings = {"top_p": 0.7, "bf16": True, "vllm_importance_sampling_correction": True}
    trainer = run(tmp_path, model, trainer_options={"rollout_func": None}, **settings, **ON_GPU)
    assert logged(trainer, "step/prompt_tokens_saved")[0] > 0.3
    assert logged(trainer, GAP.replace("max", "mean"))[0] < 0.1  # over the whole vocabulary it is -log(0.7) = 0.36
