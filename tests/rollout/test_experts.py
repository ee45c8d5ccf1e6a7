"""Mixtures of experts: the kernels against their plain twin, and LoRA on the routed tokens against PEFT's own."""

import copy
from array import array
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora.layer import ParamWrapper

from rollout import Completion, Sampling
from rollout.backends.resident.layers import Experts
from rollout.backends.resident.linear import Adapter, Linear
from rollout.backends.resident.ops import kernels, plain
from rollout.batching.groups import group_rows
from rollout.model import check
from rollout.model.experts import route_adapters
from rollout.model.families import family_of
from rollout.model.fp8_experts import quantize_stack
from rollout.model.policy import Policy
from rollout.model.routes import differing_routes
from rollout.prompts import EncodedRow
from tests.helpers.adapters import ON_EXPERTS, train_adapters, with_lora
from tests.helpers.families import family_model
from tests.helpers.gpu import needs_fp8
from tests.helpers.kernels import normal
from tests.helpers.models import DEVICE, gaps, policy_logprobs, random_prompt, tiny_tokenizer
from tests.helpers.resident import allow_resident, decode, resident_decoder, resident_sampler
from tests.helpers.training import build_trainer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")  # the interpreter's
PROMPTS, SHORT = [random_prompt(70), [5]], Sampling(max_tokens=5, ignore_eos=True)


def random_experts(count, active, rank, is_gpt_oss, hidden=72, width=80):
    def stack(columns, depth):
        weight = normal(count, *((depth, columns) if is_gpt_oss else (columns, depth))) * depth**-0.5
        return Linear((weight,), rank and Adapter(normal(count, rank, depth) / 9, normal(count, columns, rank) / 9))

    own = (normal(count), normal(count, 2 * width), normal(count, hidden), (1.702, 1.0)) if is_gpt_oss else ()
    return Experts(None, stack(2 * width, hidden), stack(hidden, width), active, count != 5, *own)


@pytest.mark.parametrize(
    ("rows", "count", "active", "rank", "is_gpt_oss"),
    [(1, 8, 2, 0, False), (20, 5, 4, 32, False), (270, 3, 1, 0, False), (9, 4, 2, 16, True), (2, 12, 10, 0, False)],
)
def test_the_kernels_choose_and_compute_as_the_plain_operation_does(rows, count, active, rank, is_gpt_oss):
    torch.manual_seed(0)
    layer, inputs = random_experts(count, active, rank, is_gpt_oss), normal(rows, 72)
    scores = normal(3, rows, count, dtype=torch.float32)
    result, expected = (ops.through_experts(inputs, scores, layer).float().sum(0) for ops in (kernels, plain))
    torch.testing.assert_close(result, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("rank", "is_gpt_oss"), [(0, False), (16, True)])
@needs_fp8
def test_the_kernels_read_experts_in_fp8(rank, is_gpt_oss):
    def in_fp8(linear):
        weight, scales = quantize_stack(linear.pieces[0], is_gpt_oss, kernels.quantize)
        return linear._replace(pieces=(weight,), fp8_scales=scales)

    torch.manual_seed(0)
    exact, inputs = random_experts(2, 2, rank, is_gpt_oss, hidden=32, width=48), normal(5, 32)
    layer, scores = replace(exact, gate_up=in_fp8(exact.gate_up), down=in_fp8(exact.down)), normal(1, 5, 2)
    result, expected = (ops.through_experts(inputs, scores, layer).float().sum(0) for ops in (kernels, plain))
    torch.testing.assert_close(result, expected, atol=1e-2, rtol=1e-2)
    assert 0.01 < (result - plain.through_experts(inputs, scores, exact).sum(0)).norm() / result.norm() < 0.1


def test_an_expert_that_no_row_chose_is_not_read():
    layer, scores = random_experts(4, 2, 0, is_gpt_oss=False), normal(1, 5, 4, dtype=torch.float32)
    scores[..., 2] = -100
    layer.gate_up.pieces[0][2] = layer.down.pieces[0][2] = torch.nan
    assert kernels.through_experts(normal(5, 72), scores, layer).isfinite().all()


def test_gpt_oss_through_the_kernels_with_its_sinks_and_biases():
    """All experts are active, so that rounding cannot change a choice."""
    model, prompt = family_model("gpt_oss", num_local_experts=2), random_prompt(12)
    half = copy.deepcopy(model).to(DEVICE, torch.float16)
    decoder = resident_decoder(half, ops=kernels, pages=8, page_size=64, graph_tokens=128)  # so with padding
    (sample,), _ = decode(decoder, [prompt], Sampling(max_tokens=2, ignore_eos=True))
    assert sample.logprobs == pytest.approx(policy_logprobs(model, prompt, sample.token_ids).tolist(), abs=0.03)


@pytest.mark.cpu
@pytest.mark.parametrize(("family", "options"), [("qwen3_moe", {}), ("gpt_oss", ON_EXPERTS)])
def test_lora_on_experts_is_never_merged_and_gives_pefts_logprobs_and_gradients(family, options, monkeypatch):
    stock = with_lora(family_model(family), **options)
    model, ids = copy.deepcopy(stock), torch.tensor(PROMPTS[:1])
    stock(ids, labels=ids).loss.backward()
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        with monkeypatch.context() as patch:
            patch.setattr(ParamWrapper, "get_delta_factors", lambda self, _: pytest.fail(self.parameter_name))
            model(ids, labels=ids).loss.backward()
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)
        train_adapters(model, 1)
        assert gaps(train_adapters(stock, 1), sampler.generate(PROMPTS, SHORT)).max() < 1e-3
        stacks = [one for one in sampler._core.backend._built.weights.entries if one.name.endswith("_proj")]
        assert len(stacks) == 4
        assert all(one.down and not one.copy and not one.merged for one in stacks)
        with model.disable_adapter(), stock.disable_adapter():
            assert gaps(stock, sampler.generate(PROMPTS, SHORT)).max() < 1e-3


@pytest.mark.cpu
@pytest.mark.parametrize("stacks", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]], ids=str)
def test_lora_on_the_experts_biases_counts_too(stacks, monkeypatch):
    names = [f"experts.{name}" for name in (*stacks, "gate_up_proj_bias")]
    stock = with_lora(family_model("gpt_oss"), target_modules=["q_proj"], target_parameters=names)
    model, ids = copy.deepcopy(stock), torch.tensor(PROMPTS[:1])
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        assert gaps(stock, sampler.generate(PROMPTS, SHORT)).max() < 1e-3
    for one in (model, stock):
        one(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


def test_a_hook_on_the_experts_still_runs_under_an_adapter():
    model, calls = with_lora(family_model("mixtral"), **ON_EXPERTS), []
    route_adapters(model)
    model.base_model.model.model.layers[0].mlp.experts.get_base_layer().register_forward_hook(
        lambda *_: calls.append(1)
    )
    model(torch.tensor(PROMPTS[1:]))
    assert calls == [1]


def test_a_draft_costs_the_experts_that_it_adds():
    cost = resident_decoder(family_model("qwen3_moe", num_experts=64, num_local_experts=64))._speculation._cost
    dense = cost._replace(weight_bytes=cost.weight_bytes + cost.expert_bytes, expert_bytes=0)
    assert (
        cost.seconds(4, 0, True) < cost.seconds(16, 0, True) < dense.seconds(16, 0, True) == dense.seconds(4, 0, True)
    )


def test_the_check_runs_a_long_row_of_gpt_oss_in_chunks(monkeypatch):
    monkeypatch.setattr(check, "_PAIRED_TOKENS", 20)
    monkeypatch.setattr(check, "_EAGER_TOKENS", 12)
    model, prompt, tokens, widths = with_lora(family_model("gpt_oss")), random_prompt(30), random_prompt(5), []
    completion = Completion(prompt, tokens, policy_logprobs(model, prompt, tokens).tolist(), "length")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: widths.append(ids[0].size(1)))
    draws = [check.Draw(completion, EncodedRow(array("i", prompt), 5), Sampling())]
    assert check.LogprobCheck(Policy(model), tiny_tokenizer(), [torch.float32], {}).run(draws).max() < 1e-4
    assert widths == [12, 12, 5, 5]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1]}), ("gpt_oss", {}), ("granitemoe", {})],
)
def test_the_recorded_routes_are_the_policys_until_a_router_changes(family, overrides):
    model, prompt = family_model(family, **overrides), random_prompt(5)
    groups, _ = group_rows([EncodedRow(array("i", prompt), 20)] * 2, 0, False)
    job = resident_decoder(model, speculation=True).decode(groups, Sampling(logit_bias={5: 14.0, 6: 12.0}))
    ((row, routes),) = job.routes.items()
    assert job.samples[row].accepted_drafts
    inputs = Policy(model), prompt, job.samples[row].token_ids, torch.tensor(routes)
    assert differing_routes(*inputs).tolist() == [[False, False]] * 20
    model.model.layers[-1].get_submodule(family_of(model.config).router).weight.data.neg_()
    assert differing_routes(*inputs).any(0).tolist() == [True, False]


@pytest.mark.cpu
@pytest.mark.parametrize(
    "lora", [{"target_modules": "all-linear"}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}], ids=str
)
def test_a_trainer_logs_how_often_routes_differ(lora, monkeypatch, tmp_path):
    allow_resident(monkeypatch)
    options = {"peft_config": LoraConfig(r=4, **lora)}
    settings = {"max_steps": 2, "engine_kwargs": {"kv_cache_memory_bytes": 1 << 22}}
    trainer = build_trainer(tmp_path, family_model("qwen3_moe"), trainer_options=options, **settings)
    trainer.train()
    assert [entry.get("rollout/routes_differ") for entry in trainer.state.log_history[:2]] == [0, None]
