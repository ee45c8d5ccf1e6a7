"""`GRPOTrainer` as a drop-in for TRL's."""

import dataclasses
import gc
import weakref

import pytest
import torch
import trl
from datasets import Dataset
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import TrainerCallback

from rollout import Sampling
from tests.helpers.models import END_OF_TURN, EOS, gaps, randomise, tiny_model, tiny_tokenizer
from tests.helpers.parity import with_lora
from tests.helpers.training import GAP, RATIO, arguments, build_trainer, logged, low_ids, prompts, recorder
from trainers import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("settings", "decoder"),
    [
        ({"kind": trl.GRPOConfig, "temperature": 0.6}, "engine"),
        ({"use_vllm": False, "top_k": 20, "num_iterations": 2, "learning_rate": 0.03}, "transformers"),
        ({"top_p": 0.8, "gradient_checkpointing": True, "use_vllm": True}, "engine"),
    ],
    ids=str,
)
def test_training_and_evaluation_sample_from_the_current_weights(tmp_path, settings, decoder):
    trainer = build_trainer(tmp_path, eval_strategy="steps", eval_steps=1, **settings)
    trainer.train()
    randomise(trainer.model, 5)  # the step number does not move
    trainer.evaluate()
    randomise(trainer.model, 6)
    assert gaps(trainer.model, trainer.sampler.generate(["hi"], Sampling(max_tokens=4))).max() < 1e-3
    assert len(logged(trainer, f"eval_{GAP}")) == 4
    assert max(logged(trainer, GAP) + logged(trainer, f"eval_{GAP}")) < 1e-3
    assert trainer.sampler.stats.decoder == decoder
    assert set(logged(trainer, "rollout/unique_prompts")) == {2}
    trainer.sampler.close()


@pytest.mark.usefixtures("real_freezing")
def test_lora_trains_and_a_dropped_trainer_frees_its_engine(tmp_path):
    trainer = build_trainer(
        tmp_path, trainer_options={"peft_config": LoraConfig(target_modules="all-linear")}, beta=0.1
    )
    trainer.train()
    assert max(logged(trainer, GAP)) < 1e-3
    assert logged(trainer, "kl")[-1] > 1e-4
    engine = weakref.ref(trainer.sampler._core.backend._engine)
    del trainer
    gc.collect()
    assert engine() is None


def test_an_adapter_is_resumed_beside_the_reference_adapter_that_trl_adds(tmp_path):
    def train(checkpoint=None):
        settings = {"beta": 0.1, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "decoder": "transformers"}
        trainer = build_trainer(tmp_path, with_lora(tiny_model()), **settings)
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    torch.testing.assert_close(train(), train(str(tmp_path / "checkpoint-1")))


def test_a_request_that_a_callback_leaves_open_does_not_turn_an_evaluation_into_training(tmp_path):
    class Asks(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.sampler.submit("a", Sampling(max_tokens=40, ignore_eos=True))

        def on_log(self, *_, **__):
            assert trainer.sampler._core.batch.is_idle

    settings = {"decoder": "transformers", "eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    trainer = build_trainer(tmp_path, trainer_options={"callbacks": [Asks()]}, **settings)
    trainer.train()
    assert len(logged(trainer, "eval_reward")) == len(logged(trainer, "reward")) == 2


def test_a_resumed_run_goes_on_as_the_whole_run_did(tmp_path):
    whole, resumed = [], []
    trainer = build_trainer(tmp_path, reward=recorder(whole), max_steps=4, save_strategy="steps", save_steps=2)
    trainer.train()
    trainer.reward_funcs[0] = recorder(resumed)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    trainer.sampler.close()
    assert resumed == whole[2:]


def test_the_seed_reaches_the_sampler(tmp_path):
    runs = [[], [], []]
    for seed, seen in zip((1, 1, 2), runs, strict=True):
        build_trainer(
            tmp_path, reward=recorder(seen), seed=seed, max_steps=1, use_vllm=False, shuffle_dataset=False
        ).train()
    assert runs[0] == runs[1]
    assert not set(map(tuple, runs[0][0])) & set(map(tuple, runs[2][0]))


def test_streamed_prompts_train_in_groups_and_a_mixed_group_is_refused(tmp_path):
    stream = {"train_dataset": prompts().to_iterable_dataset()}
    trainer = build_trainer(tmp_path, trainer_options=stream, use_vllm=False, max_steps=1)
    trainer.train()
    assert logged(trainer, "rollout/unique_prompts") == [2]
    with pytest.raises(ValueError, match="Rows 4 and 6 of the batch are in one group"):
        trainer._generate_and_score_completions([{"prompt": text} for text in "aaaabbcb"])


@pytest.mark.parametrize("ending", ["second EOS", "stop token", "stop string"])
def test_a_completion_that_stopped_is_not_counted_as_truncated(tmp_path, ending):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    letters = list("abcdefghijklmnopqrstuvwxyz")
    ends = tokenizer.convert_tokens_to_ids(letters)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN, *ends * (ending == "second EOS")]
    options = {"stop token": {"stop_token_ids": ends}, "stop string": {"stop": letters}}.get(ending)
    seen = []
    trainer = build_trainer(
        tmp_path, model, recorder(seen), use_vllm=False, mask_truncated_completions=True, generation_kwargs=options
    )
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": "12"}] * 32)
    stopped = [ids[-1] in (0, EOS, END_OF_TURN, *ends) for ids in seen[0]]
    assert 4 < sum(stopped) < 28
    assert batch["completion_mask"].any(1).tolist() == stopped
    assert trainer._metrics["train"]["completions/clipped_ratio"] == [1 - sum(stopped) / 32]


@pytest.mark.parametrize("sampling", [None, Sampling(max_tokens=3, top_k=5)], ids=["the trainer's", "its own"])
def test_a_rollout_function_samples_over_several_turns(tmp_path, sampling):
    def rollout(prompts, trainer):
        first = trainer.sampler.generate(prompts, sampling)
        second = trainer.sampler.generate([[*c.prompt_token_ids, *c.token_ids, 9, 9] for c in first], sampling)
        turns = list(zip(first, second, strict=True))
        with pytest.raises(AttributeError, match=r"trainer\.sampler\.generate"):
            trainer.vllm_generation.llm.generate(prompts)
        return {
            "prompt_ids": [a.prompt_token_ids for a, _ in turns],
            "completion_ids": [[*a.token_ids, 9, 9, *b.token_ids] for a, b in turns],
            "logprobs": [[*a.logprobs, 0.0, 0.0, *b.logprobs] for a, b in turns],
            "env_mask": [[1] * len(a.token_ids) + [0, 0] + [1] * len(b.token_ids) for a, b in turns],
        }

    trainer = build_trainer(tmp_path, trainer_options={"rollout_func": rollout}, top_p=0.7, **RATIO)
    trainer.train()
    assert max(logged(trainer, GAP)) < 1e-3
    sampling = Sampling(max_tokens=2, temperature=0.5)
    with pytest.raises(ValueError, match="does not apply this `temperature`"):
        trainer.train()
    trainer.sampler.close()


def test_a_rollout_functions_own_stop_strings_do_not_count_as_truncation(tmp_path):
    drawn = []

    def rollout(prompts, trainer):
        drawn.extend(trainer.sampler.generate(prompts, Sampling(max_tokens=8, stop=list("abcdefghijklmnopqrstuvwxyz"))))
        names = {"prompt_ids": "prompt_token_ids", "completion_ids": "token_ids", "logprobs": "logprobs"}
        return {key: [getattr(completion, name) for completion in drawn] for key, name in names.items()}

    options = {"use_vllm": False, "mask_truncated_completions": True}
    trainer = build_trainer(tmp_path, trainer_options={"rollout_func": rollout}, **options)
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": "12"}] * 32)
    stopped = [completion.finish_reason == "stop" or completion.token_ids[-1] == 0 for completion in drawn]
    assert 4 < sum(stopped) < 28
    assert batch["completion_mask"].any(1).tolist() == stopped


def test_a_policy_that_vllm_cannot_load_falls_back_unless_vllm_is_asked_for(tmp_path, capsys):
    adapter = {"peft_config": IA3Config(task_type="CAUSAL_LM")}
    trainer = build_trainer(tmp_path, trainer_options=adapter)
    trainer.train()
    assert trainer.sampler.stats.decoder == "transformers"
    assert max(logged(trainer, GAP)) < 1e-3
    assert "without vLLM, which is slower. Adapter" in capsys.readouterr().out
    with pytest.raises(ValueError, match="only LoRA"):
        build_trainer(tmp_path, trainer_options=adapter, use_vllm=True)
    tuned = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert build_trainer(tmp_path, tuned).sampler is None


def test_trls_own_generation_refuses_an_option_that_it_would_ignore(tmp_path):
    with pytest.raises(ValueError, match="'max_tokens'"):
        build_trainer(tmp_path, generation_kwargs={"max_tokens": 2, "suppress_tokens": [5]})


def test_a_cache_too_small_for_a_whole_completion_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds 128 tokens, too few for one row of 2\d\d"):
        build_trainer(tmp_path, max_completion_length=200, engine_kwargs={"kv_cache_memory_bytes": 1 << 18})


def test_a_job_that_cannot_fit_is_refused_before_step_one(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)needs .* and has 0\.10 GiB.*optimizer state.*`memory_budget`"):
        build_trainer(tmp_path, memory_budget="0.1GiB")


def test_a_users_subclass_of_trls_trainer_gets_the_sampler(tmp_path):
    class Theirs(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            self.losses = getattr(self, "losses", 0) + 1
            return super()._compute_loss(model, inputs)

    class Mine(GRPOTrainer, Theirs):
        pass

    trainer = Mine(tiny_model(), low_ids, arguments(tmp_path), prompts(), None, tiny_tokenizer())
    trainer.train()
    trainer.sampler.close()
    assert (trainer.losses, trainer.sampler.stats.rows, trainer.sampler.stats.decoder) == (3, 8, "engine")
    assert max(logged(trainer, GAP)) < 1e-3


def sampling_of(trainer):
    return trainer.sampler.default_sampling


def engine_of(trainer):
    return trainer.sampler._core.backend._engine.llm.llm_engine.model_config


# Each of TRL's generation settings, off its default: how to see that it took effect, or the refusal that names it.
GENERATION_SETTINGS = {
    "num_generations": (2, lambda t: logged(t, "rollout/unique_prompts") == [4]),
    "num_generations_eval": (2, lambda t: t.evaluate()["eval_rollout/unique_prompts"] == 4),
    "max_completion_length": (3, lambda t: logged(t, "completions/max_length") == [3]),
    "generation_batch_size": (16, lambda t: logged(t, "rollout/rows") == [16]),
    "steps_per_generation": (2, lambda t: logged(t, "rollout/rows") == [16]),
    "temperature": (0.5, lambda t: sampling_of(t).temperature == 0.5),
    "top_p": (0.5, lambda t: sampling_of(t).top_p == 0.5),
    "top_k": (5, lambda t: sampling_of(t).top_k == 5),
    "min_p": (0.1, lambda t: sampling_of(t).min_p == 0.1),
    "repetition_penalty": (1.2, lambda t: sampling_of(t).repetition_penalty == 1.2),
    "generation_kwargs": ({"max_tokens": 2}, lambda t: logged(t, "completions/max_length") == [2]),
    "chat_template_kwargs": (
        {"mark": "!"},
        lambda t: t.sampler.generate([[{"role": "user", "content": ""}]])[0].prompt_token_ids[-1] == 4,
    ),
    "cache_implementation": ("dynamic", lambda t: t.generation_config.cache_implementation == "dynamic"),
    "use_transformers_continuous_batching": (True, None),
    "ds3_gather_for_generation": (False, lambda t: t.sampler.stats.rows == 8),  # as in TRL, nothing without ZeRO-3
    "use_vllm": (True, lambda t: t.sampler.stats.decoder == "engine"),
    "vllm_mode": ("remote", "`vllm_mode`"),
    "vllm_model_impl": ("auto", lambda t: engine_of(t).model_impl == "auto"),
    "vllm_enable_sleep_mode": (True, "is ignored"),
    "vllm_gpu_memory_utilization": (0.5, "is ignored"),
    "vllm_structured_outputs_regex": ("[ab]{3}", lambda t: logged(t, "completions/mean_length") == [4]),
    "vllm_max_model_length": (64, lambda t: engine_of(t).max_model_len == 64),
    "vllm_tensor_parallel_size": (2, "`tensor_parallel_size` is 2"),
    "vllm_importance_sampling_correction": (False, lambda t: not logged(t, GAP)),
    "cast_lm_head_to_fp32": (True, lambda t: engine_of(t).hf_config.head_dtype == "float32"),
}
ON_THE_ENGINE = ("use_vllm", "vllm_", "cast_", "repetition")


def test_the_table_has_every_generation_setting():
    names = [field.name for field in dataclasses.fields(trl.GRPOConfig)]
    generation = names[names.index("generation_batch_size") : names.index("vllm_tensor_parallel_size") + 1]
    assert {name for name in generation if not name.startswith(("vllm_server", "vllm_group"))} <= set(
        GENERATION_SETTINGS
    )


@pytest.mark.parametrize("name", GENERATION_SETTINGS)
def test_each_generation_setting_is_honoured_or_refused_by_name(tmp_path, caplog, name):
    value, check = GENERATION_SETTINGS[name]
    settings = {name: value, "max_steps": 1} | ({} if name.startswith(ON_THE_ENGINE) else {"decoder": "transformers"})
    if isinstance(check, str) and check != "is ignored":
        with pytest.raises(ValueError, match=check):
            build_trainer(tmp_path, **settings)
        return
    chats = Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in prompts()])
    trainer = build_trainer(tmp_path, trainer_options={"train_dataset": chats}, **settings)
    if check is None:  # TRL's own path, which needs a GPU
        assert (trainer.sampler, trainer.use_vllm, getattr(trainer, name)) == (None, False, True)
        return
    trainer.train()
    assert check in caplog.text if isinstance(check, str) else check(trainer)
    assert bool(trainer.sampler) == (name != "cache_implementation")
    if trainer.sampler:
        assert max(logged(trainer, "rollout/logprob_gap")) < 1e-4
        trainer.sampler.close()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation_kwargs": {"temperature": 0.3}}, "the trainer scores at 1.0"),
        ({"generation_kwargs": {"seed": 1}}, "'seed'"),
        ({"generation_kwargs": {"n": 4}}, "'n'"),
        ({"generation_kwargs": {"presence_penalty": 1.0}, "use_vllm": True}, "`presence_penalty`"),
        ({"generation_kwargs": {"logit_bias": {"5": 3}}, "use_vllm": True}, "`logit_bias`"),
        ({"generation_kwargs": {"num_beams": 2}, "use_vllm": True}, "num_beams"),
        ({"repetition_penalty": 1.2, "use_vllm": True}, "`repetition_penalty`"),
        ({"loss_type": "vespo", "use_vllm": True}, "VESPO"),
        ({"use_vllm": False, "decoder": "engine"}, "contradicts"),
        ({"decoder": "fast"}, "`decoder` must be one of"),
        ({"memory_budget": "lots"}, "`memory_budget`"),
        ({"vllm_mode": "server", "decoder": "engine"}, "`decoder` cannot be honoured"),
    ],
    ids=str,
)
def test_settings_that_would_bias_training_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        arguments(tmp_path, **settings)


def test_a_saved_config_opens_again(tmp_path):
    args = arguments(tmp_path, top_p=0.9, memory_budget="40GiB", engine_kwargs={"max_num_seqs": 64})
    torch.save(args, tmp_path / "args.bin")
    loaded = torch.load(tmp_path / "args.bin", weights_only=False)
    assert isinstance(loaded, GRPOConfig)
    assert loaded.to_dict() == args.to_dict()


def test_the_loader_reads_each_row_of_a_batch_once_and_gives_each_generation_its_own(tmp_path, monkeypatch):
    chats = [{"prompt": [{"role": "user", "content": str(at)}]} for at in range(4)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_generations": 4}
    trainer = build_trainer(tmp_path, decoder="transformers", shuffle_dataset=False, **settings)
    trainer.train_dataset, read, real = Dataset.from_list(chats), [], Dataset.__getitems__
    monkeypatch.setattr(Dataset, "__getitems__", lambda data, indices: read.append(indices) or real(data, indices))
    batches = list(trainer.get_train_dataloader())
    assert read == [[0, 1], [2, 3]]
    assert batches == [[chats[at]] * 4 + [chats[at + 1]] * 4 for at in (0, 2) for _ in range(4)]
    assert len({id(row["prompt"][0]) for batch in batches for row in batch}) == 8 * 8
