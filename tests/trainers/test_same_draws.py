"""With `use_vllm` unset a trainer draws from TRL's distribution, wherever the generation settings come from."""

import copy
import random
from unittest import mock

import pytest
import torch
import trl
from transformers import GenerationConfig, LlamaForCausalLM

import trainers
from rollout import Sampling
from tests.helpers.models import DEVICE, END_OF_TURN, EOS, PAD, random_text, tiny_model, tiny_tokenizer
from tests.helpers.parity import with_lora
from tests.helpers.resident import resident_decoder
from tests.helpers.training import arguments, build_trainer, logged, low_ids, prompts

ROWS = [random_text(6, seed // 2) for seed in range(6)]  # of one length, as some releases penalise the padding
IN_CONFIG = {
    "temperature": [0.6, 1.4], "top_k": [None, 0, 7], "top_p": [0.5, 0.88], "min_p": [0.0, 0.05, 0.3],
    "repetition_penalty": [1.3],
}  # fmt: skip
APPLIED = {
    "top_k": [None, 0, 20], "top_p": [None, 0.7], "min_p": [None, 0.1], "repetition_penalty": [None, 1.1],
    "max_new_tokens": [3, 11], "do_sample": [True, True, False], "eos_token_id": [END_OF_TURN, list(range(40, 120))],
}  # fmt: skip
NEUTRAL = {
    "max_length": [9, 4096], "use_cache": [True], "num_beams": [1], "typical_p": [1.0], "min_new_tokens": [0],
    "length_penalty": [2.0], "renormalize_logits": [True], "suppress_tokens": [[]], "guidance_scale": [1.0],
    "no_repeat_ngram_size": [0], "epsilon_cutoff": [0.0],
}  # fmt: skip
ONLY_IN_MODEL = {
    "temperature": [0.3], "cache_implementation": ["hybrid", "dynamic"], "presence_penalty": [1.5], "max_tokens": [2],
    "chat_format": ["chatml"],
}  # fmt: skip
UNAPPLIED = {
    "suppress_tokens": [5, 6], "begin_suppress_tokens": [5], "min_new_tokens": 4, "min_length": 12,
    "bad_words_ids": [[5], [6, 7]], "typical_p": 0.5, "top_h": 0.4, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01,
    "no_repeat_ngram_size": 2, "sequence_bias": [[[5], 3.0]], "forced_eos_token_id": EOS, "num_beams": 2,
    "exponential_decay_length_penalty": (2, 1.5), "guidance_scale": 1.5, "max_time": 60.0,
    "encoder_repetition_penalty": 1.5, "watermarking_config": {"bias": 2.0},
}  # fmt: skip
SAMPLES = {"do_sample": True, "eos_token_id": [EOS, END_OF_TURN]}
PUBLISHED = {
    "Qwen2.5": SAMPLES | {"repetition_penalty": 1.1, "temperature": 0.7, "top_p": 0.8, "top_k": 20},
    "Qwen2.5 base": {"do_sample": False, "max_new_tokens": 2048},
    "Qwen3": SAMPLES | {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "Llama 3": SAMPLES | {"temperature": 0.6, "max_length": 4096, "top_p": 0.9},
    "Gemma 3": SAMPLES | {"cache_implementation": "hybrid", "top_k": 64, "top_p": 0.95},
    "SmolLM2": {"_from_model_config": True, "eos_token_id": EOS, "transformers_version": "4.42.3"},
}


def model_with(**options):
    model = tiny_model()
    model.generation_config = GenerationConfig(**{"eos_token_id": [EOS, *range(4, 30)]} | copy.deepcopy(options))
    return model


def build(folder, library, model, kind="GRPO", **settings):
    trainer, config = getattr(library, f"{kind}Trainer"), getattr(library, f"{kind}Config")
    given = {"model": model, "train_dataset": prompts(), "processing_class": tiny_tokenizer()}
    settings = copy.deepcopy({"use_cpu": DEVICE.type == "cpu"} | settings)
    if library is trainers:
        settings.setdefault("decoder", "transformers")
    if kind != "Distillation":
        return trainer(reward_funcs=low_ids, args=arguments(folder, config, beta=0.0, **settings), **given)
    plain = {"bf16": False, "gradient_checkpointing": False, "report_to": "none", "max_completion_length": 8}
    return trainer(teacher_model=tiny_model(), args=config(str(folder), **plain | settings), **given)


def draw(trainer):
    trainer.model.train()
    return trainer._generate(ROWS)[1]


def assert_draws_as_trl(ours, stock):
    """TRL's own generation is made to pick the tokens that ours drew, and shows what it would have drawn them from."""
    drawn, shares = draw(ours), []
    completions = [one.completion for one in ours.vllm_generation.rollout.draws]

    def pick(probabilities, num_samples):
        step = len(shares)
        shares.append(probabilities)
        return torch.tensor([[ids[step] if step < len(ids) else 259] for ids in drawn])

    with mock.patch("torch.multinomial", pick):
        expected = draw(stock)
    for row, (completion, ids) in enumerate(zip(completions, expected, strict=True)):
        # After a token that only `generate` takes for an end, TRL keeps the padding too.
        assert ids == drawn[row] + [PAD] * (len(ids) - len(drawn[row]))
        assert ids[-1] not in [*stock.eos_token_ids, PAD] or drawn[row][-1] in [*ours.eos_token_ids, PAD]
        assert completion.finish_reason == "stop" or drawn[row][-1] not in ours.eos_token_ids
        for at, token in enumerate(completion.token_ids if shares else ()):
            support = completion.support[at] if completion.support else list(range(260))
            assert support == shares[at][row].nonzero()[:, 0].tolist()
            assert completion.logprobs[at] == pytest.approx(shares[at][row, token].log().item(), abs=1e-3)


def some(rng, choices, share):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < share}


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(48))
def test_random_settings_give_trls_distribution_and_ends(tmp_path, seed):
    rng, kind = random.Random(seed), ("GRPO", "GRPO", "RLOO", "Distillation")[seed % 4]
    own = some(rng, APPLIED | NEUTRAL | ONLY_IN_MODEL, 0.4)
    settings = some(rng, IN_CONFIG, 0.5) | {"generation_kwargs": some(rng, APPLIED | NEUTRAL, 0.2)}
    ours, stock = (build(tmp_path, library, model_with(**own), kind, **settings) for library in (trainers, trl))
    if seed % 3 == 0:
        ours.sampler._core.backend._decoder = resident_decoder(ours.model)
    assert_draws_as_trl(ours, stock)

    changed, changed_in_model = some(rng, APPLIED | NEUTRAL, 0.2), some(rng, APPLIED, 0.3)
    for trainer in (ours, stock):  # as a callback would
        vars(trainer.generation_config).update(changed)
        vars(trainer.model.generation_config).update(changed_in_model)
    assert_draws_as_trl(ours, stock)


@pytest.mark.cpu
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_generation_configs_keep_the_sampler(tmp_path, name):
    ours, stock = (build(tmp_path, library, model_with(**PUBLISHED[name]), top_k=None) for library in (trainers, trl))
    assert_draws_as_trl(ours, stock)


@pytest.mark.cpu
def test_the_engine_applies_the_filters_in_trls_order_unless_vllm_is_asked_for(tmp_path):
    settings = {"top_p": 0.7, "top_k": 40, "temperature": 0.8, "repetition_penalty": 1.2}
    ours = build(tmp_path, trainers, model_with(min_p=0.1), decoder="auto", **settings)
    with ours.sampler:
        assert_draws_as_trl(ours, build(tmp_path, trl, model_with(min_p=0.1), **settings))
        assert ours.sampler.stats.decoder == "engine"
        first, last = (
            ours.sampler.generate(ROWS[:1], Sampling(max_tokens=1, top_p=0.7, min_p=0.1, min_p_last=is_last))[0]
            for is_last in (False, True)
        )
        assert set(first.support[0]) < set(last.support[0])
    model = model_with(typical_p=0.5, top_k=3)
    with build(
        tmp_path, trainers, model, decoder="auto", use_vllm=True, top_p=0.7, min_p=0.1, top_k=None
    ).sampler as own:
        assert own.default_sampling == Sampling(max_tokens=8, top_p=0.7, min_p=0.1)


def test_both_filters_fall_back_where_vllm_has_no_device(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.backends.vllm.internals.device_type", lambda: "")
    ours = build(tmp_path, trainers, tiny_model(), decoder="auto", top_p=0.7, min_p=0.1)
    assert ours.sampler.plan is None


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["auto", "engine"])
def test_min_p_comes_last_on_a_gpu(tmp_path, decoder):
    settings = {"top_p": 0.7, "min_p": 0.1, "bf16": True, "engine_kwargs": {"kv_cache_memory_bytes": 1 << 27}}
    trainer = build(tmp_path, trainers, tiny_model(), decoder=decoder, **settings)
    with trainer.sampler as sampler:
        trainer.train()
        assert sampler.stats.decoder == decoder.replace("auto", "resident")
        last, first, only_min_p, only_top_p = (
            set(sampler.generate(ROWS[:1], sampling)[0].support[0])
            for sampling in (None, Sampling(top_p=0.7, min_p=0.1), Sampling(min_p=0.1), Sampling(top_p=0.7))
        )
    assert first < last
    assert len(last ^ (only_min_p & only_top_p)) <= 2  # a prompt that is cached rounds a little differently


@pytest.mark.cpu
@pytest.mark.parametrize("name", UNAPPLIED)
def test_an_option_that_only_transformers_has_leaves_generation_to_trl(tmp_path, capsys, name):
    option = {name: UNAPPLIED[name]}
    assert build(tmp_path, trainers, model_with(), generation_kwargs=option).sampler is None
    assert f"because `generation_kwargs[{name!r}]` is set" in capsys.readouterr().out
    found = [draw(build(tmp_path, library, model_with(**option))) for library in (trainers, trl)]
    assert found[0] == found[1]
    assert f"because the model's generation config sets `{name}`" in capsys.readouterr().out


@pytest.mark.cpu
def test_the_models_option_can_be_switched_off_and_is_refused_where_trl_cannot_serve(tmp_path):
    def trainer(**settings):
        return build(tmp_path, trainers, with_lora(model_with(typical_p=0.5)), **settings)

    assert trainer().sampler is None
    assert trainer(generation_kwargs={"typical_p": 1.0}).sampler
    for settings in ({"decoder": "engine"}, {"constraint": {"regex": "a"}}, {"max_staleness": 1}):
        with pytest.raises(ValueError, match="generation config sets `typical_p`"):
            trainer(**settings)


@pytest.mark.cpu
def test_a_model_with_its_own_generate_keeps_it(tmp_path, capsys):
    class Terse(LlamaForCausalLM):
        def generate(self, **inputs):
            return super().generate(**inputs, max_new_tokens=1)

    model = tiny_model()
    model.__class__ = Terse
    assert set(map(len, draw(build(tmp_path, trainers, model)))) == {1}
    assert "the model has its own `generate`" in capsys.readouterr().out


@pytest.mark.cpu
def test_without_a_completion_length_the_models_limit_holds(tmp_path):
    def longest(**options):
        model = model_with(eos_token_id=EOS, **options)
        trainer = build(tmp_path, trainers, model, max_completion_length=None, vllm_max_model_length=40)
        return max(map(len, draw(trainer))), bool(trainer.sampler)

    assert [longest(max_new_tokens=5), longest(max_length=12), longest()] == [(5, True), (5, False), (33, True)]


@pytest.mark.cpu
def test_ignore_eos_makes_eos_token_id_the_only_end(tmp_path):
    options = {"eos_token_id": list(range(200, 260)), "ignore_eos": True}
    drawn = draw(build(tmp_path, trainers, model_with(eos_token_id=list(range(2, 100))), generation_kwargs=options))
    assert all(max(ids[:-1], default=0) < 200 and (ids[-1] >= 200 or len(ids) == 8) for ids in drawn)
    assert any(min(ids[:-1], default=100) < 100 for ids in drawn)


@pytest.mark.cpu
def test_a_subclass_that_adds_such_an_option_leaves_generation_to_trl(tmp_path):
    class Theirs(trl.GRPOTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.generation_config.suppress_tokens = self.generation_kwargs["suppress_tokens"] = list(range(250))

    args = arguments(tmp_path, decoder="transformers")
    mine = type("Mine", (trainers.GRPOTrainer, Theirs), {})
    assert min(map(min, draw(mine(tiny_model(), low_ids, args, prompts(), None, tiny_tokenizer())))) >= 250


@pytest.mark.cpu
@pytest.mark.parametrize("owner", ["trainer", "model"])
def test_such_an_option_leaves_generation_to_trl_when_it_comes_later(tmp_path, caplog, owner):
    trainer = build(tmp_path, trainers, tiny_model())
    draw(trainer)
    (trainer if owner == "trainer" else trainer.model).generation_config.suppress_tokens = list(range(250))
    assert min(map(min, draw(trainer))) >= 250
    assert "now sets `suppress_tokens`" in caplog.text


@pytest.mark.cpu
def test_each_turn_of_a_rollout_function_has_the_whole_length_that_is_set_at_that_moment(tmp_path):
    lengths = []

    def rollout(prompts, trainer):
        ids, _ = trainer._tokenize_prompts(prompts)
        contexts = ids
        for limit in (8, 8, 3):
            trainer.generation_config.max_new_tokens = limit
            turn, logprobs, _ = trainer._generate_single_turn(contexts, None, 1)
            lengths.append(set(map(len, turn)))
            ids, contexts = contexts, [context + own for context, own in zip(contexts, turn, strict=True)]
        return {"prompt_ids": ids, "completion_ids": turn, "logprobs": logprobs}

    settings = {"decoder": "transformers", "max_steps": 1, "generation_kwargs": {"ignore_eos": True}}
    trainer = build_trainer(tmp_path, trainer_options={"rollout_func": rollout}, **settings)
    trainer.train()
    assert lengths == [{8}, {8}, {3}]
    assert logged(trainer, "rollout/rows") == [24]
