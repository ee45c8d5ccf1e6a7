"""FP8 weights and an FP8 cache behind a sampler, and the layer that holds a frozen base."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rollout import RolloutConfig, Sampling
from rollout.backends.resident import eligibility
from rollout.model import fp8
from rollout.model.fp8_base import quantize_base, round_base
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream
from tests.helpers.adapters import ON_EXPERTS, train_adapters, with_lora
from tests.helpers.families import family_model
from tests.helpers.four_bit import in_four_bits
from tests.helpers.models import DEVICE, completion_logits, gaps, random_prompt, randomise, tiny_model
from tests.helpers.resident import allow_resident, fp8_sampler

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="they hold float32 logprobs to the policy's")
PROMPTS, SHORT = [random_prompt(9), [5]], Sampling(max_tokens=5, ignore_eos=True)


@pytest.fixture(autouse=True)
def _resident(monkeypatch):
    allow_resident(monkeypatch)


def fp8_layers(model):
    return [module for module in model.modules() if isinstance(module, fp8.Fp8Linear)]


def in_fp8(model):
    quantize_base(Policy(model), DEVICE)
    return model


def assert_samples_from(sampler, model, exact):
    """The last bit of a float32 can tip a rounding to FP8, after which the rest of that row differs too."""
    completions = sampler.generate(PROMPTS, SHORT, n=2)
    assert gaps(model, completions).median() < 1e-4
    assert 5e-3 < gaps(exact, completions).mean() < 0.5


def relative_error(result, expected):
    return float((result.detach() - expected.detach()).norm() / expected.detach().norm())


def test_a_layer_is_near_the_exact_one_in_both_passes_whatever_the_sizes_of_its_rows():
    torch.manual_seed(0)
    exact, sizes = torch.nn.Linear(64, 48), 10 ** torch.linspace(-6, 3, 10).view(2, 5, 1)
    columns = 10 ** torch.linspace(-3, 3, 48)
    exact.weight.data *= columns[:, None]
    exact.bias.data *= columns
    fp8.quantize_layer(layer := copy.deepcopy(exact), DEVICE)
    inputs, gradient = torch.randn(2, 5, 64, requires_grad=True), torch.randn(2, 5, 48) * sizes
    found, expected = (torch.autograd.grad(one(inputs), [inputs, one.bias], gradient) for one in (layer, exact))
    assert 0.01 < relative_error(found[0] / sizes, expected[0] / sizes) < 0.05
    assert found[1].allclose(expected[1])
    assert 0.01 < relative_error(layer(inputs) / columns, exact(inputs) / columns) < 0.05
    assert layer(torch.zeros(1, 64)).equal(exact.bias[None])
    assert layer.bfloat16().weight.dtype == torch.uint8


def test_torch_accepts_the_operands_of_a_gpus_product():
    """The meta device takes a GPU's path, and checks shapes, types and layouts."""
    fp8.quantize_layer(layer := torch.nn.Linear(64, 48), torch.device("meta"))
    inputs = torch.empty(7, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)
    fp8._Product.apply(inputs, layer.weight, layer.weight_scales, torch.bfloat16).sum().backward()
    assert (inputs.grad.shape, inputs.grad.dtype) == (inputs.shape, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("qwen2", {}, 14),
        ("phi3", {"target_modules": ["o_proj"]}, 8),
        ("qwen3_5_text", {}, 13),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["q_proj"]}, 8),
    ],
)
def test_with_lora_the_decoder_reads_the_policys_own_fp8_base(family, options, layers):
    exact = copy.deepcopy(model := with_lora(family_model(family), **options))
    with fp8_sampler(model) as sampler:
        backend = sampler._core.backend
        assert len(fp8_layers(model)) == layers
        assert "weights in FP8" in backend.describe()
        down = backend._built.weights.by_name["layers.1.mlp.down_proj.weight"]
        assert down.pieces[0] is model.base_model.model.model.layers[1].mlp.down_proj.weight
        assert not any(
            entry.merged for entry in backend._layout.entries(backend._find(), False, True) if entry.fp8_scales
        )
        for one in (model, exact):
            train_adapters(one, seed=1)
        sampler.sync_weights()
        assert_samples_from(sampler, model, exact)


def test_a_module_that_is_trained_whole_starts_as_its_reference():
    model = in_fp8(get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])))
    with model.disable_adapter():
        reference = completion_logits(model, PROMPTS[0], [7, 8])
    assert completion_logits(model, PROMPTS[0], [7, 8]).equal(reference)


@pytest.mark.parametrize(("family", "options"), [("qwen3_moe", {}), ("gpt_oss", ON_EXPERTS | {"target_modules": []})])
def test_experts_in_fp8_are_read_in_place_and_compute_as_their_rounded_weights_do(family, options):
    """The first has an adapter on its routers too, and the second only on its stacks, which are transposed."""
    exact = copy.deepcopy(model := with_lora(family_model(family), **options))
    with fp8_sampler(model) as sampler:
        experts = model.base_model.model.model.layers[1].mlp.experts
        stack = sampler._core.backend._built.weights.by_name["layers.1.mlp.experts.down_proj"].pieces[0]
        assert stack is experts.get_base_layer().down_proj
        assert stack.dtype == torch.uint8
        assert_samples_from(sampler, model, exact)

    round_base(Policy(exact))
    hidden, chosen = torch.randn(6, 128, requires_grad=True), torch.rand(6, 4).topk(2).indices
    results = []
    for one in (experts, exact.base_model.model.model.layers[1].mlp.experts):
        output, leaves = one(hidden, chosen, torch.ones(6, 2)), [own for own in one.parameters() if own.requires_grad]
        results.append([output, *torch.autograd.grad(output.square().sum(), [hidden, *leaves])])
    assert max(map(relative_error, *results)) < 1e-5
    streamed, merged = dict(WeightStream(Policy(model))), model.merge_and_unload()
    assert type(merged.model.layers[1].mlp.experts).__module__.startswith("transformers.")
    torch.testing.assert_close(merged.state_dict(), exact.merge_and_unload().state_dict())
    torch.testing.assert_close(streamed, dict(merged.named_parameters()))


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_without_lora_each_sync_refreshes_an_fp8_copy_and_the_policy_stays_as_it_is(family):
    model = family_model(family)
    with fp8_sampler(model, speculation=True) as sampler:
        randomise(model, seed=1)
        sampler.sync_weights()
        assert not fp8_layers(model)
        assert_samples_from(sampler, in_fp8(copy.deepcopy(model).requires_grad_(False)), model)
        numbers = sum(one.numel() for name, one in model.named_parameters() if name.endswith(("proj.weight", "proj")))
        assert numbers < sampler._core.backend.plan.demand.weights < 1.1 * numbers


@pytest.mark.parametrize("family", ["qwen3", "gemma4_text"])
def test_an_fp8_cache_takes_a_byte_for_a_number(family):
    model, sizes = family_model(family), {}
    for dtype in ("auto", "fp8"):
        with fp8_sampler(model, None, kv_cache_dtype=dtype) as sampler:
            gap = gaps(model, sampler.generate(PROMPTS, SHORT, n=2)).mean()
            backend = sampler._core.backend
            sizes[dtype] = backend._cache_size.pages, backend.plan.demand.kv_least
    assert 1e-3 < gap < 0.15
    assert sizes["fp8"][0] // 4 >= sizes["auto"][0] - 1
    assert sizes["fp8"][1] * 4 == sizes["auto"][1]


def test_merging_gives_a_plain_model_with_the_base_that_was_trained_on(tmp_path):
    exact = copy.deepcopy(model := with_lora(tiny_model("qwen2"), size=0.2, target_modules=["q_proj", "v_proj"]))
    for name, layer in in_fp8(model).named_modules():
        if isinstance(layer, fp8.Fp8Linear):
            exact.get_submodule(name).weight.data = fp8.dequantize(layer.weight, layer.weight_scales)
    streamed = dict(WeightStream(Policy(model)))
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.merge_adapter()
    merged = model.merge_and_unload(safe_merge=True)
    assert not fp8_layers(merged)
    merged.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(
        *(completion_logits(one, PROMPTS[0], [7, 8]) for one in (loaded, exact)), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(streamed, dict(loaded.named_parameters()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "int8"}, '`quantization` must be "fp8" or None'),
        ({"kv_cache_dtype": "fp8_e5m2"}, '`kv_cache_dtype` must be "auto" or "fp8"'),
        ({"quantization": "fp8", "decoder": "engine"}, '`quantization="fp8"` needs the resident decoder'),
        ({"kv_cache_dtype": "fp8", "decoder": "transformers"}, '`kv_cache_dtype="fp8"` needs the resident decoder'),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        RolloutConfig(**settings)


def test_a_model_that_is_refused_is_left_as_it_was(tmp_path, monkeypatch):
    def assert_refused(model, reason):
        with pytest.raises(ValueError, match=f'`quantization="fp8"` cannot be honoured: .*{reason}'):
            fp8_sampler(model)
        assert not fp8_layers(model)

    assert_refused(with_lora(tiny_model(), use_dora=True), "DoRA")
    assert_refused(with_lora(tiny_model(mlp_bias=True)), "mlp_bias")
    (hooked := with_lora(tiny_model())).get_input_embeddings().register_forward_hook(lambda *_: None)
    assert_refused(hooked, "forward hook")
    tiny_model().save_pretrained(tmp_path)
    assert_refused(get_peft_model(in_four_bits(tmp_path), LoraConfig()), "quantised already")
    monkeypatch.setattr(eligibility, "resident_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert_refused(with_lora(tiny_model()), "8.9 or later, and this one has 8.0")


@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_that_was_added_after_quantising_is_merged_too(safe_merge):
    def adapted(prepare):
        model = with_lora(tiny_model(), target_modules=["down_proj"])
        prepare(Policy(model))
        torch.manual_seed(0)
        model.add_adapter("later", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        model.set_adapter("later")
        return model

    found, expected = adapted(lambda policy: quantize_base(policy, policy.device)), adapted(round_base)
    with pytest.raises(ValueError, match="merge_and_unload"):
        found.merge_adapter(safe_merge=safe_merge)
    torch.testing.assert_close(*(one.merge_and_unload(safe_merge=safe_merge).state_dict() for one in (found, expected)))
