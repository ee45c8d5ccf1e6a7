"""Rounding to 16 bits: an adapter survives it, and the limit of the logprob checks is measured from it."""

from array import array
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.model.check import Draw, LogprobCheck
from rollout.model.merging import round_stochastically
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream
from rollout.prompts import EncodedRow
from tests.helpers.families import family_model
from tests.helpers.four_bit import qlora
from tests.helpers.models import DEVICE, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.resident import allow_resident
from tests.helpers.training import build_trainer

SIXTEEN_BITS = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("value", [1.0, -0.0123, 3e-6, -1e-7])
def test_a_value_becomes_one_of_its_neighbours_and_is_right_on_average(dtype, value):
    below = torch.tensor(value, dtype=dtype)
    above = below.nextafter(2 * below)
    step = above.double() - below.double()
    values = torch.full((1 << 18,), float(below.double() + step / 64), device=DEVICE)
    rounded = round_stochastically(values, dtype, seed=0).cpu()
    assert set(rounded.tolist()) == {float(below), float(above)}
    assert float((rounded.double().mean() - below.double()) / step) == pytest.approx(1 / 64, rel=0.06)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_what_is_not_finite_stays_so(dtype):
    values = torch.tensor([-1, 0x7FFFFFFF, 0x7F800000], dtype=torch.int32, device=DEVICE).view(torch.float32)
    assert not round_stochastically(values.repeat(100), dtype, seed=0).isfinite().any()


def adapted(dtype, size, **options):
    """Its adapter changes a weight by about `size`."""
    torch.manual_seed(0)
    model = get_peft_model(
        tiny_model(dtype=dtype), LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", **options)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=10 * size)
    return model


def streamed(model, dtype):
    stream = WeightStream(Policy(model))
    stream.merges_into = dtype
    return torch.cat([tensor.to(dtype).double().flatten() for name, tensor in stream if "_proj" in name])


@pytest.mark.parametrize("base", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_far_below_one_step_of_bf16_reaches_the_engine_whole(base, use_dora):
    untrained, model = (adapted(base, size, use_dora=use_dora) for size in (0, 1e-5))
    start, state = streamed(untrained, torch.bfloat16), torch.get_rng_state()
    change = streamed(model, torch.float32) - streamed(untrained, torch.float32)
    merged = streamed(model, torch.bfloat16)
    assert float((merged - start) @ change / (change @ change)) == pytest.approx(1, abs=0.05)
    assert merged.equal(streamed(model, torch.bfloat16))
    assert torch.get_rng_state().equal(state)
    # A zero adapter adds no noise. DoRA on bf16 is never zero, as PEFT rounds its first magnitudes.
    assert start.equal(streamed(tiny_model(dtype=base), torch.bfloat16)) != (use_dora and base == torch.bfloat16)


@pytest.mark.cpu
@pytest.mark.parametrize(("bf16", "share"), [(False, 1), (True, 0)])
def test_a_small_step_of_float32_weights_reaches_the_sampler_as_far_as_it_moves_the_policy(
    bf16, share, monkeypatch, tmp_path
):
    """Under autocast the policy itself rounds such a step away. A CPU is given a GPU's type for the copy."""
    allow_resident(monkeypatch)
    model, options = tiny_model().bfloat16().float(), {"kv_cache_memory_bytes": 1 << 22}
    trainer = build_trainer(tmp_path, model, bf16=bf16, engine_kwargs=options | ({} if bf16 else {"dtype": "bfloat16"}))
    weight = model.model.layers[0].mlp.down_proj.weight

    def in_sampler():
        trainer.sampler.sync_weights()
        return trainer.sampler._core.backend._built.weights.by_name["layers.0.mlp.down_proj.weight"].pieces[0].clone()

    start = in_sampler()
    assert start.dtype == torch.bfloat16
    assert start.equal(weight.bfloat16())
    weight.data += (step := weight.data.abs() * 1e-3 * torch.randn_like(weight).sign())
    assert float(((in_sampler().float() - start) * step).sum() / step.square().sum()) == pytest.approx(share, abs=0.15)


@pytest.mark.parametrize("decoder", [pytest.param("engine", marks=pytest.mark.cpu), "resident"])
def test_a_merged_copy_holds_the_stochastically_rounded_sum(decoder, monkeypatch):
    monkeypatch.setattr("rollout.backends.resident.weights._has_plain_lora", lambda _: False)  # as for DoRA
    allow_resident(monkeypatch)
    options = {"kv_cache_memory_bytes": 1 << 22} if decoder == "resident" else {}
    config = RolloutConfig(decoder=decoder, max_model_len=64, engine_kwargs=options)
    model = adapted(torch.bfloat16, 1e-5).to(DEVICE)
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:

        def logprobs():
            sampler.load_state_dict({"format": 1, "seed": 0, "calls": 0})
            return [one.logprobs for one in sampler.generate([random_prompt(9)], Sampling(max_tokens=8), n=4)]

        with_adapter = logprobs()
        stream = WeightStream(Policy(model))
        stream.merges_into = torch.bfloat16
        merged = dict(stream)
        with model.disable_adapter():
            assert logprobs() != with_adapter
        # The adapter stays on, as a GPU has other kernels for the weights that it reads in place.
        for name, layer in model.base_model.model.named_modules():
            if hasattr(layer, "base_layer"):
                layer.base_layer.weight.data.copy_(merged[f"{name}.weight"])
                layer.lora_B["default"].weight.data.zero_()
        sampler.sync_weights()
        assert logprobs() == with_adapter


def draws_of(model, rows=4, tokens=48):
    sampling = Sampling(max_tokens=tokens, ignore_eos=True)
    with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(decoder="transformers")) as sampler:
        completions = sampler.generate([random_prompt(30, seed) for seed in range(rows)], sampling)
    return [Draw(one, EncodedRow(array("i", one.prompt_token_ids), tokens), sampling) for one in completions]


def logprobs_under(check, draws):
    return torch.cat([check._logprobs(draw, check._last_logits(draw)) for draw in draws])


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_two_rows_of_different_lengths_are_checked_in_one_pass(family):
    model, passes = family_model(family), []
    draws = [*draws_of(model, 1, 140), *draws_of(model, 2, 3)[1:]]
    check = LogprobCheck(Policy(model), None, [torch.float32], {})
    sampled = torch.tensor([value for draw in draws for value in draw.completion.logprobs[-128:]])
    model.register_forward_hook(lambda *_: passes.append(1))
    gaps = check.run(draws)
    assert len(passes) == 1
    torch.testing.assert_close(gaps, (logprobs_under(check, draws) - sampled).abs(), atol=1e-4, rtol=0)


def shifted(draws, nats):
    for draw in draws:
        draw.completion.logprobs[:] = [value + nats for value in draw.completion.logprobs]
    return draws


@pytest.mark.parametrize(("dtype", "wrong_by"), [(torch.bfloat16, 0.12), (torch.float16, 0.012)])
def test_a_gap_of_a_few_times_the_measured_rounding_is_refused(dtype, wrong_by):
    model = tiny_model(dtype=dtype)
    check, draws = LogprobCheck(Policy(model), None, [dtype], {}), draws_of(model)
    state = torch.get_rng_state()
    check.run(draws)
    assert torch.get_rng_state().equal(state)
    exact = LogprobCheck(Policy(tiny_model(dtype=dtype).float()), None, [], {})
    true_rounding = (logprobs_under(exact, draws) - logprobs_under(check, draws)).abs().mean()
    assert true_rounding < check.rounding < 4 * true_rounding
    with pytest.raises(RolloutError, match="rounding explains at most"):
        check.run(shifted(draws, wrong_by))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_4_bit_base_is_held_to_the_rounding_of_its_types(is_prepared, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = qlora(tmp_path, is_prepared=is_prepared, device=DEVICE).eval()
    check, draws = LogprobCheck(Policy(model), None, [model.dtype], {}), draws_of(model, 2, 24)
    assert check.dtype == torch.bfloat16
    check.run(draws)
    with pytest.raises(RolloutError, match="rounding explains at most"):
        check.run(shifted(draws, 0.15))


def test_few_or_repeated_tokens_get_more_room_up_to_a_ceiling():
    model = tiny_model(dtype=torch.bfloat16)
    check, draws = LogprobCheck(Policy(model), None, [torch.bfloat16], {}), draws_of(model, 1, 4)
    check.run(draws)
    limit, unsure = partial(check.limit, draws), -torch.linspace(3, 4, 256)
    assert limit(unsure / 1000) < limit(unsure) < limit(unsure[:4]) == pytest.approx(limit(unsure[:4].repeat(64)))
    check.rounding = 1.0
    assert limit(unsure) == 0.25
    assert LogprobCheck(Policy(model), None, [torch.float32], {}).limit(draws, unsure) == 1e-3
    assert LogprobCheck(Policy(model), None, [], {"kv_cache_dtype": "fp8"}).limit(draws, unsure) == 0.5


def test_rotary_frequencies_in_16_bits_count_as_rounding():
    def rounding(model):
        check = LogprobCheck(Policy(model), None, [torch.bfloat16], {})
        check.run(draws_of(model, 1, 400))
        return check.rounding

    assert rounding(tiny_model().bfloat16()) > 1.2 * rounding(tiny_model(dtype=torch.bfloat16))
