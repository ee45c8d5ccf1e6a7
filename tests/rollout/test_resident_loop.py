"""The resident loop on a CPU, against Transformers. The kernels have their own tests."""

import random

import pytest
import torch

from rollout import RolloutError, Sampling
from rollout.backends.base import trial_draws
from rollout.backends.resident.eligibility import why_not_this_model
from rollout.backends.resident.graphs import Graphs
from rollout.backends.resident.stepper import Stepper
from rollout.model.check import LogprobCheck
from rollout.model.families import RESIDENT
from rollout.model.policy import Policy
from tests.helpers.families import DELTA_NET, family_model
from tests.helpers.models import completion_logits, random_prompt, randomise, tiny_model, tiny_tokenizer
from tests.helpers.resident import assert_same, decode, reference, resident_decoder

LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


VARIANTS = [
    ("llama", {"rope_parameters": LLAMA3_ROPE, "sliding_window": 5}),  # which a Llama ignores
    ("qwen2", {"rope_parameters": YARN_ROPE}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    ("qwen3", {"head_dim": 64, "tie_word_embeddings": False}),
    ("mistral", {"num_key_value_heads": 1, "sliding_window": 6}),
    ("phi3", {"sliding_window": 11}),
    ("llama", {"attention_bias": True}),
    ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("qwen3_5_text", {"num_hidden_layers": 3, "layer_types": [*DELTA_NET["layer_types"], "linear_attention"]}),
]


@pytest.mark.parametrize(("family", "overrides"), [(family, {}) for family in RESIDENT] + VARIANTS)
def test_each_family_matches_the_policys_forward_pass(family, overrides):
    model = family_model(family, **overrides)
    assert why_not_this_model(model.config, {}) is None
    prompts = [random_prompt(41)] * 3 + [[7], random_prompt(8), random_prompt(2)]
    sampling = Sampling(max_tokens=12, temperature=0.6, logit_bias={77: -100})  # Gemma 4's image token
    samples, _ = decode(resident_decoder(model), prompts, sampling)
    if "qwen3_5" not in family:
        assert_same(decode(resident_decoder(model, graph_tokens=32), prompts, sampling)[0], samples)
    for prompt, sample in zip(prompts, samples, strict=True):
        logits = (completion_logits(model, prompt, sample.token_ids) - 100 * (torch.arange(260) == 77)) / 0.6
        assert sample.logprobs == pytest.approx(logits.log_softmax(1)[range(12), sample.token_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("seed", "family"), list(enumerate(["llama"] * 10 + ["qwen3_5_text"] * 5 + ["gemma4_text"] * 3))
)
def test_any_batch_under_any_schedule_gives_the_reference_draws(seed, family):
    rng, model = random.Random(seed), family_model(family)
    system = random_prompt(rng.choice([0, 3, 13]), seed)
    distinct = [system + random_prompt(rng.randint(1, 20), rng.random()) for _ in range(rng.randint(1, 4))]
    prompts = rng.choices(distinct, k=rng.randint(1, 14))
    limits = [rng.choice([1, 2, 9, 45]) for _ in prompts]
    settings = [{}, {"top_k": 9}, {"top_p": 0.7, "temperature": 0.8}, {"repetition_penalty": 1.7, "min_p": 0.05}]
    sampling = Sampling(stop_token_ids=rng.sample(range(260), 6), stop=["a", "Z!"], **settings[seed % 4])
    sizes = {"max_rows": [1, 5, 16], "prefill_tokens": [5, 64], "pages": [21, 30, 400]}
    sizes["graph_tokens"] = [0] if family == "qwen3_5_text" else [0, 8, 64]
    decoder = resident_decoder(model, **{name: rng.choice(options) for name, options in sizes.items()})
    expected = reference(model, prompts, sampling, limits)
    for _ in ("cold", "with the first call's pages still cached"):
        assert_same(decode(decoder, prompts, sampling, limits)[0], expected)


@pytest.mark.parametrize(
    ("seed", "family", "overrides"),
    [(0, "gemma3_text", {}), (1, "gemma4_text", {}), (2, "mistral", {"sliding_window": 6}), (3, "gemma3_text", {})],
)
def test_rows_give_up_the_pages_that_have_left_their_window(seed, family, overrides):
    """The window pages would hold only two of these rows whole."""
    model, sampling = family_model(family, **overrides), Sampling(max_tokens=50, ignore_eos=True, top_k=2 + 99 * seed)
    prompts = [random_prompt(60, seed)] * 3 + [random_prompt(60, seed)[:45], random_prompt(3)]
    decoder = resident_decoder(model, window_pages=60, speculation=seed == 0, graph_tokens=seed * 16)
    samples, prefilled = decode(decoder, prompts, sampling)
    assert_same(samples, reference(model, prompts, sampling))
    assert prefilled <= 60 + 2 + 45 + 3, "no row was preempted"
    later, sampling = [prompts[0] + samples[0].token_ids + [9]], Sampling(max_tokens=5)
    samples, prefilled = decode(decoder, later, sampling)
    assert_same(samples, reference(model, later, sampling))
    assert prefilled <= 4, "a later turn finds its history"


def test_rows_that_give_way_are_recomputed_and_not_cut_short(model):
    prompts, sampling = [random_prompt(10)] * 6, Sampling(max_tokens=100, repetition_penalty=1.3)
    samples, prefilled = decode(resident_decoder(model, pages=45), prompts, sampling)
    assert prefilled > 50
    assert_same(samples, reference(model, prompts, sampling))


def test_only_a_short_prefill_runs_in_graphs_of_a_few_sizes(model, monkeypatch):
    keys, run = [], Graphs.run
    monkeypatch.setattr(Graphs, "run", lambda self, key, *rest: (keys.append(key), run(self, key, *rest)))
    decoder, sampling = resident_decoder(model, max_rows=80, graph_tokens=128), Sampling(max_tokens=1)

    def sizes(prompts):
        keys.clear()
        assert_same(decode(decoder, prompts, sampling)[0], reference(model, prompts, sampling))
        return [key[1] for key in keys if key[0] == "prefill"]

    assert sizes([random_prompt(150)]) == [128, 32]
    assert sizes([[token, 5] for token in range(10, 80)]) == [64, 16]  # more rows than a graph has room for
    assert sizes([random_prompt(200, seed) for seed in range(1, 4)]) == []


def test_a_system_prompt_is_prefilled_once(model):
    system = random_prompt(40)
    prompts = [[*system, 10 + group, 5, 6] for group in range(4) for _ in range(3)]
    _, prefilled = decode(resident_decoder(model), prompts, Sampling(max_tokens=2))
    assert prefilled == 40 + 4 * 2 + 12


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_later_turn_does_not_prefill_its_history(family):
    model = family_model(family)
    decoder, sampling = resident_decoder(model, max_rows=4), Sampling(max_tokens=21)
    prompts = [random_prompt(20)] * 4
    first, _ = decode(decoder, prompts, sampling)
    prompts = [prompt + sample.token_ids + [9, 9, 9] for prompt, sample in zip(prompts, first, strict=True)]
    second, prefilled = decode(decoder, prompts, sampling)
    assert prefilled == 4 * (1 + 3)  # each row's last draw, which was never fed in, and its tool output
    assert_same(second, reference(model, prompts, sampling))


def test_a_kept_state_serves_only_a_prompt_that_extends_all_that_it_has_seen():
    model = family_model("qwen3_5_text")
    decoder, free = resident_decoder(model), Sampling(max_tokens=6, ignore_eos=True)

    def turn(prompts, sampling=free):
        samples, prefilled = decode(decoder, prompts, sampling)
        assert_same(samples, reference(model, prompts, sampling))
        return prompts[0] + samples[0].token_ids, prefilled

    chat, _ = turn([random_prompt(9)])
    assert turn([chat[:-1], [*chat[:3], 7, *chat[4:]]], Sampling(max_tokens=1, logit_bias={8: 100}))[1] == 14 + 15
    chat, prefilled = turn([chat] * 3)  # one row takes it over, and two copy that
    assert prefilled == 3
    letter = tiny_tokenizer().convert_tokens_to_ids("a")
    chat, prefilled = turn([[*chat, 9]], Sampling(max_tokens=6, stop=["aa"], logit_bias={letter: 100}))
    assert (prefilled, chat[-3:]) == (2, [9, letter, letter])
    assert turn([[*chat, 9]])[1] == 11, "its burst ran past the stop string, so only an older state serves"


def test_nan_names_the_row_and_leaves_the_decoder_usable():
    model = tiny_model(tie_word_embeddings=False)
    decoder, prompts = resident_decoder(model), [[5, 6, 7], [5, 200, 7]]
    sampling = Sampling(max_tokens=3, logit_bias={200: -100})
    with torch.no_grad():
        model.model.embed_tokens.weight[200] = torch.nan
    with pytest.raises(RolloutError, match=r"row 1 .* position 0"):
        decode(decoder, prompts, sampling)
    assert_same(decode(decoder, prompts[:1], sampling)[0], reference(model, prompts[:1], sampling))


@pytest.mark.parametrize("wrong", [False, True])
def test_the_start_up_check_tells_a_wrong_forward_pass_from_a_right_one(model, wrong):
    scorer = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 500.0}) if wrong else model
    randomise(scorer, 0)

    check = LogprobCheck(Policy(scorer), tiny_tokenizer(), [torch.float32], {})
    reason = check.why_they_differ(trial_draws(resident_decoder(model), check, 512))
    assert "from the policy's" in reason if wrong else reason is None


@pytest.mark.parametrize(
    ("family", "overrides", "engine_kwargs", "reason"),
    [
        ("gemma2", {}, {}, "not gemma2"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ("llama", {"hidden_act": "relu"}, {}, "not relu"),
        ("qwen3_5_text", {"linear_key_head_dim": 64}, {}, "heads of 128"),
        ("llama", {"mlp_bias": True}, {}, "bias"),
        ("llama", {"head_dim": 96}, {}, "head size"),
        ("llama", {}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ("llama", {}, {"an_option_of_a_later_vllm": True}, "an_option_of_a_later_vllm"),
        ("llama", {}, {"hf_overrides": {"rms_norm_eps": 1.0}}, "hf_overrides"),
    ],
)
def test_what_does_not_qualify_gets_its_reason(family, overrides, engine_kwargs, reason):
    assert reason in why_not_this_model(family_model(family, **overrides).config, engine_kwargs)


@pytest.mark.parametrize("speculation", [False, True])
def test_a_quiet_batch_takes_long_bursts_that_stop_when_a_row_ends(model, speculation, monkeypatch):
    prompts, limits, sampling = [random_prompt(9)] * 3, [150, 190, 330], Sampling(max_tokens=330, ignore_eos=True)
    bursts, collect = [], Stepper._collect
    monkeypatch.setattr(Stepper, "_collect", lambda *args: bursts.append(args[2]) or collect(*args))
    samples, _ = decode(resident_decoder(model, speculation=speculation), prompts, sampling, limits)
    assert_same(samples, reference(model, prompts, sampling, limits))
    assert speculation or bursts == [16] * 8 + [32, 32, 64, 64, 10]
