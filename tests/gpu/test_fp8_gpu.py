"""FP8 on tensor cores: torch's product, whole models in CUDA graphs, and the compiled update."""

import copy

import pytest
import torch
from peft import LoraConfig

from rollout.backends.resident.linear import Quantized
from rollout.backends.resident.ops import kernels
from rollout.model import fp8
from rollout.model.fp8_base import quantize_base
from rollout.model.policy import Policy
from tests.helpers.gpu import RAGGED, SHAPE, free, gpu_model, mean_gap, needs_fp8
from tests.helpers.linear import random_linear
from tests.helpers.models import DEVICE, policy_logprobs, random_prompt, tiny_model
from tests.helpers.parity import with_lora
from tests.helpers.resident import fp8_sampler
from tests.helpers.scoring import joined, plain_gradients, ragged, scorer_gradients
from tests.helpers.training import at, build_trainer, logged
from trainers import PackedScorer

pytestmark = [pytest.mark.gpu, needs_fp8]


def fp8s_own_error(model, completions):
    """The mean gap of these tokens between the model in float32 and a copy with `Fp8Linear` layers."""
    exact, rounded = copy.deepcopy(model).float(), copy.deepcopy(model).requires_grad_(False)
    quantize_base(Policy(rounded), DEVICE)
    logprobs = [
        torch.cat([policy_logprobs(one, row.prompt_token_ids, row.token_ids) for row in completions])
        for one in (exact, rounded)
    ]
    return float(torch.sub(*logprobs).abs().mean())


@pytest.mark.parametrize("rows", [8, 256, 1000])
def test_a_product_as_deep_as_a_7b_models_loses_less_in_its_sum_than_in_its_rounding(rows):
    """Rounding both sides to FP8 changes a product by about 4%."""
    torch.manual_seed(0)
    inputs, linear = torch.randn(rows, 18944).to(DEVICE), random_linear([256], 18944, torch.bfloat16, bits="fp8")
    rounded, weight = fp8.quantize(inputs), (linear.pieces[0].view(fp8.FP8), linear.fp8_scales)
    exact = fp8.dequantize(*rounded).double() @ fp8.dequantize(*weight).double().T
    by_torch = fp8.product(*rounded, *weight, torch.bfloat16)
    by_kernel = kernels.project(Quantized(inputs.bfloat16(), *rounded), linear).sum(0)
    errors = [float((one - exact).norm() / exact.norm()) for one in (by_torch, by_kernel)]
    print(f"errors of torch's product and of the decoder's: {errors}")
    assert max(errors) < 0.02


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("adapts", "quantization", "cache"), [(True, "fp8", "fp8"), (False, "fp8", "auto"), (False, None, "fp8")]
)
def test_the_decoder_is_within_fp8s_own_error(family, adapts, quantization, cache):
    """That error is about 0.2 on these models. Reading one wrong page gives about 1."""
    exact = copy.deepcopy(model := with_lora(gpu_model(family)).eval() if adapts else gpu_model(family))
    with fp8_sampler(model, quantization, 2048, 1 << 28, kv_cache_dtype=cache) as sampler:
        for prompts, n in ((RAGGED, 2), (RAGGED[:2], 100), (RAGGED[:1], 300), (RAGGED[:1], 600)):  # tiles, then torch
            rows = sampler.generate(prompts, free(20), n=n)[:: -(-n // 8)]
            gap, own = mean_gap(exact, rows), fp8s_own_error(exact, rows)
            print(f"gap with {n} rows for a prompt: {gap}. FP8's own: {own}")
            assert gap < 1.5 * own


def test_an_fp8_cache_is_as_accurate_at_32768_tokens_as_at_512():
    with fp8_sampler(model := gpu_model(), None, 32768, 1 << 28, kv_cache_dtype="fp8") as sampler:
        rows = [sampler.generate([random_prompt(length - 64)], free(64), n=4) for length in (512, 32768)]
    short, long = (mean_gap(model, completions) for completions in rows)
    print(f"gaps at 512 and at 32,768 tokens: {short}, {long}")
    assert long < 2 * short
    assert short < 1.5 * fp8s_own_error(model, rows[0])


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_updates_gradient_points_as_the_exact_one_does(compiles):
    model, rows = with_lora(gpu_model("qwen2")).train(), ragged()
    exact, _ = plain_gradients(copy.deepcopy(model).float(), rows)
    quantize_base(Policy(model), DEVICE)
    scorer = PackedScorer(model, compile=compiles)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found, _ = scorer_gradients(model, scorer, rows)
    assert not scorer.why_not_packed
    assert scorer.budget.compiler.is_on == compiles
    cosine = float(torch.cosine_similarity(joined(found), joined(exact), 0))
    print(f"cosine: {cosine}")
    assert cosine > 0.9


def test_a_base_that_is_loaded_by_name_is_never_on_the_gpu_in_16_bits(tmp_path):
    model = tiny_model(dtype=torch.bfloat16, **SHAPE | {"intermediate_size": 8192, "num_hidden_layers": 32})
    model.save_pretrained(tmp_path / "model")
    settings = {"quantization": "fp8", "kv_cache_dtype": "fp8", "model_init_kwargs": {"dtype": "bfloat16"}}
    settings |= {"use_cpu": False, "bf16": True, "max_steps": 1, "engine_kwargs": {"kv_cache_memory_bytes": 1 << 24}}
    peaks = []
    note_peak = at(["on_init_end"], lambda: peaks.append(torch.cuda.max_memory_allocated()))  # before the sampler
    options = {"peft_config": LoraConfig(r=4, target_modules=["q_proj"]), "callbacks": [note_peak]}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer = build_trainer(tmp_path, str(tmp_path / "model"), trainer_options=options, **settings)
    assert peaks[0] - before < 0.7 * model.get_memory_footprint()
    trainer.train()
    assert logged(trainer, "grad_norm")[0] > 0
    trainer.sampler.close()
