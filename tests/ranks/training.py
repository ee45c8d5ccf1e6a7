"""The whole trainer on two ranks, under whichever config launched them: in bf16 on a GPU, and in float32 on a CPU."""

import os
import random
import signal
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import compare_versions, gather_object
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from benchmarks.common.launching import ON_GPU, device_settings
from rollout import RolloutError, Sampling
from rollout.model.policy import Policy, is_a, unwrap
from rollout.model.structure import changes_no_value
from tests.helpers.gpu import BF16_GAP, SHAPE
from tests.helpers.launching import save_tiny_model
from tests.helpers.models import EOS, random_prompt, random_text, tiny_model
from tests.helpers.parity import half_flat, with_lora, worst_error
from tests.helpers.resident import allow_resident
from tests.helpers.tools import ToolUser
from tests.helpers.training import GAP, RATIO, build_trainer, logged, prompts

MODEL = SHAPE | {"max_position_embeddings": 2048} if ON_GPU else {}
SAMPLED = {"max_steps": 2, "max_completion_length": 12, "vllm_max_model_length": 256, "optim": "adamw_torch"}
SAMPLED |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "pad_to_multiple_of": 4}
# With `cache_implementation` no engine starts. At this rate a step changes each weight by its gradient.
SCRIPTED = {"cache_implementation": "dynamic", "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
SCRIPTED |= {"shuffle_dataset": False, "gradient_accumulation_steps": 4, "pad_to_multiple_of": 4, "loss_type": "grpo"}
WITHOUT_AN_ENGINE = {"decoder": "transformers", "engine_kwargs": None}
SCRIPTED_ROWS = 24  # of all ranks. Both flat groups are on rank 1, and the second group of rank 0 is far the longest.
SCRIPTED_PROMPTS = [random_text(length) for length in (9, 33, 15, 21, 12, 14)]


def wrapper():
    """That the launcher's config asks for."""
    asked = {"FSDPModule": "ACCELERATE_USE_FSDP", "DeepSpeedEngine": "ACCELERATE_USE_DEEPSPEED"}
    return next((name for name in asked if os.environ.get(asked[name]) == "true"), "DistributedDataParallel")


def is_sharded():
    return wrapper() == "FSDPModule" or os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3"


def can_evaluate_first():
    return wrapper() == "DistributedDataParallel" or (
        wrapper() == "FSDPModule" and compare_versions("accelerate", ">=", "1.16")
    )


def machine():
    """The settings for this device. Call it before building each trainer."""
    room = {"memory_budget": "6GiB", "engine_kwargs": {"kv_cache_memory_bytes": 1 << 27}}  # launches run side by side
    return device_settings() | room | {"gradient_checkpointing": ON_GPU}


def policy(lora=False, **overrides):
    """Its weights are exact in bf16."""
    unset_hf_deepspeed_config()  # or an earlier trainer's ZeRO-3 would shard it as it is built
    model = tiny_model(**MODEL | overrides)
    model = with_lora(model) if lora else model
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def whole_weights(model):
    """The trained ones, in float32."""

    def whole(weight):
        if wrapper() == "DeepSpeedEngine":
            from deepspeed.utils import safe_get_full_fp32_param

            return safe_get_full_fp32_param(weight)
        return weight.full_tensor() if is_a(weight, "DTensor") else weight

    trained = {name: one for name, one in unwrap(model).named_parameters() if one.requires_grad}
    return {name: whole(one).detach().float().cpu() for name, one in trained.items()}


def assert_trained_as_one(trainer):
    """Returns the weights."""
    assert any(is_a(module, wrapper()) for module in trainer.model_wrapped.modules())
    assert Policy(trainer.model).is_sharded == is_sharded()
    assert ("nccl" in dist.get_backend()) == ON_GPU
    own, other = gather_object([whole_weights(trainer.model)])
    torch.testing.assert_close(own, other, rtol=0, atol=0)
    return own


def assert_sampled_from_the_policy(trainer):
    gaps = logged(trainer, "rollout/logprob_gap")
    print(f"decoder: {trainer.sampler.stats.decoder}, gaps: {gaps}")
    assert len(gaps) == trainer.args.max_steps
    assert max(gaps) < (BF16_GAP if ON_GPU else 1e-3)
    assert trainer.sampler.stats.decoder in ("resident", "engine")
    assert max(logged(trainer, "grad_norm")) > 0
    return assert_trained_as_one(trainer)


def by_place_in_group(prompts, trainer):
    """A `rollout_func` that gives a batch the same completions, however many ranks it is spread over."""
    completions = []
    for row, prompt in enumerate(prompts, trainer.args.process_index * len(prompts)):
        rng = random.Random(f"{prompt},{row % trainer.num_generations}")
        completions.append([*random_prompt(rng.randint(1, 60 if len(prompt) > 30 else 12), rng.random()), EOS])
    ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": [[-6.0] * len(one) for one in completions]}


def scripted_options():
    return {"rollout_func": by_place_in_group, "train_dataset": Dataset.from_dict({"prompt": SCRIPTED_PROMPTS})}


def update(folder, lora=False, before=None, **settings):
    """Leaves the step's gradients, which the test compares with those of one rank."""
    settings |= SCRIPTED | {"per_device_train_batch_size": SCRIPTED_ROWS // 8}
    model = policy(lora)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    trainer = build_trainer(folder, model, half_flat, trainer_options=scripted_options(), **machine() | settings)
    if before:
        before(trainer)
    trainer.train()
    gradients = {name: start[name] - weight for name, weight in assert_trained_as_one(trainer).items()}
    if trainer.is_world_process_zero():
        completions = list(trainer._logs["completion"])
        torch.save({"gradients": gradients, "completions": completions, "lora": lora}, folder / "step.pt")
    assert logged(trainer, "step/busiest_rank")[0] < 1.2  # it would be 1.5 if no row moved
    assert sum(len(passes) for _, passes in trainer._update.planner._planned) < 4  # so a micro-batch had none
    return trainer


def update_of_all_weights(folder):
    update(folder)


def update_of_an_adapter(folder):
    update(folder, lora=True)


def trains_an_adapter_whose_reference_is_idle_in_the_update(folder):
    assert "ref" in update(folder, lora=True, beta=0.1).model.peft_config


def update_compiled(folder):
    assert update(folder, torch_compile=True)._update.budget.compiler.is_on


def update_after_an_evaluation(folder):
    refusal = pytest.raises(
        ValueError, match=r"eval_on_start|only makes sense with ZeRO Stage 3|must be passed together"
    )
    with nullcontext() if can_evaluate_first() else refusal:
        update(folder, before=lambda trainer: trainer.evaluate())


def trains_and_resumes(folder, **settings):
    """Under top-p, with a group that is split over the ranks, rows that move, and an evaluation between the steps."""
    settings |= SAMPLED | RATIO | {"top_p": 0.9, "save_strategy": "steps", "save_steps": 1}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "model_init_kwargs": {"dtype": "float32"}}
    unset_hf_deepspeed_config()
    path = save_tiny_model(folder / "model", **MODEL)  # which only rank 0 writes
    dist.barrier()
    runs = []
    for checkpoint in (None, str(folder / "checkpoint-1")):
        trainer = build_trainer(folder, path, half_flat, **machine() | settings)
        with trainer.sampler:
            trainer.train(resume_from_checkpoint=checkpoint)
            runs.append((assert_sampled_from_the_policy(trainer), logged(trainer, "reward")))
        # Over all tokens that are trained on, so those of rows that have moved were scored over their own masks.
        assert max(logged(trainer, GAP.replace("max", "mean") if ON_GPU else GAP)) < (BF16_GAP if ON_GPU else 1e-3)
    (weights, rewards), (resumed_weights, resumed_rewards) = runs
    assert resumed_rewards == rewards
    # Adam moves each weight by about the rate. Without its state, the mean would be off by a third of that.
    assert max((weights[name] - resumed_weights[name]).abs().mean() for name in weights) < 0.05 * 3e-3
    assert load_file(folder / "checkpoint-2/model.safetensors").keys() >= weights.keys()


def resumes_inside_torch_compile(folder):
    """`torch_compile=True` puts a wrapper around the model. Nothing is compiled here, to save time."""
    with torch._dynamo.config.patch(disable=True):
        trains_and_resumes(folder, torch_compile=True)


class WatchesOutputs(TrainerCallback):
    """DeepSpeed, and DDP with a static graph, start their work when a backward pass reaches the wrapper's output."""

    def __init__(self, trainer):
        self._trainer, self.made, self.reached = weakref.proxy(trainer), 0, 0

    def on_train_begin(self, *_, **__):
        self._trainer.model_wrapped.register_forward_hook(changes_no_value(partial(self._watch)))

    def _watch(self, module, inputs, output):
        if torch.is_grad_enabled():
            self.made += 1
            output[0].register_hook(self._count)

    def _count(self, gradient):
        self.reached += 1


def trains_with_the_resident_decoder(folder):
    """On a CPU too. It copies a sharded policy, and reads any other in place. No rank may start an engine alone."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_resident(monkeypatch)
        trainer = build_trainer(folder, policy(lora=True), **machine() | SAMPLED | {"max_steps": 2})
        with trainer.sampler as sampler:
            trainer.train()
            assert_sampled_from_the_policy(trainer)
            assert sampler.stats.decoder == "resident"
            copies = [bool(one.copy) for one in sampler._core.backend._built.weights.entries if one.is_linear]
            assert ON_GPU or set(copies) == {is_sharded()}
            with pytest.raises(ValueError, match=r'start together\. Set `decoder="engine"`'):
                sampler.generate([[5]], Sampling(extra={"min_tokens": 0}))


def resumes_in_a_batch_with_several_rows_on_one_rank(folder):
    """The output layer is a unit of its own, so ranks that scored in different ways would wait for each other."""

    def rollout(prompts, _):
        rows = [[[7 + at, 8], [9, 10 + at]][: 1 + dist.get_rank()] for at in range(len(prompts))]
        return {"prompt_ids": [[[5, 6]] * len(own) for own in rows], "completion_ids": rows, "logprobs": None}

    settings = {"share_prompts": False, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
    settings |= {"trainer_options": {"rollout_func": rollout}}
    weights = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_resident(monkeypatch)
        for checkpoint in (None, str(folder / "checkpoint-1")):
            model = policy(tie_word_embeddings=False)
            trainer = build_trainer(folder, model, **machine() | SAMPLED | settings)
            with trainer.sampler:
                trainer.train(resume_from_checkpoint=checkpoint)
            weights.append(assert_trained_as_one(trainer))
    assert worst_error(weights[:1], weights[1:]) < 1e-4


def ranks_give_up_the_resident_decoder_together(folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_resident(monkeypatch)
        if dist.get_rank() == 1:
            monkeypatch.setattr("rollout.backends.resident.stepper.Stepper.start", lambda *_: 1 / 0)
        trainer = build_trainer(folder, policy(lora=True), **machine() | SAMPLED | {"max_steps": 1})
        trainer.train()
        with trainer.sampler as sampler:
            assert_sampled_from_the_policy(trainer)
            assert sampler.stats.decoder == "engine"


def trains_an_adapter_beside_a_sleeping_engine(folder):
    """Under min-p, whose masks the update scores over. A CPU's engine stays awake."""
    settings = SAMPLED | RATIO | {"vllm_enable_sleep_mode": ON_GPU, "max_steps": 3, "min_p": 0.05}
    trainer = build_trainer(folder, policy(lora=True), **machine() | settings)
    trainer.add_callback(outputs := WatchesOutputs(trainer))
    with trainer.sampler as sampler:
        if can_evaluate_first():
            trainer.evaluate()
        trainer.train()
        assert outputs.made == outputs.reached >= 3
        assert_sampled_from_the_policy(trainer)
        assert sampler.plan.placement.sleeps == ON_GPU
        assert bool(sampler.plan.kept_frozen) == bool(sampler._core.backend._weights._kept) == is_sharded()
        if is_sharded() and not ON_GPU:
            with pytest.raises(RolloutError, match="on every rank"):
                sampler.generate([[5, 6]])
        sampler.sync_weights()
        assert len(sampler.generate([[5, 6]])) == 1


def agents_take_different_numbers_of_turns(folder):
    user = ToolUser(turns=3 * dist.get_rank())
    unset_hf_deepspeed_config()
    trainer = user.trainer(
        folder, shape=MODEL, stream_rewards=True, **machine() | {"max_steps": 2, "optim": "adamw_torch"}
    )
    with trainer.sampler:
        trainer.train()
        assert_sampled_from_the_policy(trainer)
    assert gather_object([user.calls > 0]) == [False, True]
    assert user.syncs == 2


def carries_groups_over(folder):
    """Each prompt is trained on once, though each rank carries its own groups and their rows move."""

    def reward(prompts, **rows):
        seen.extend(prompts[::2])
        return half_flat(prompts, **rows)

    settings = SAMPLED | {"max_staleness": 2, "max_steps": 3, "num_generations": 2, "max_completion_length": 40}
    settings |= {"generation_kwargs": {"stop_token_ids": list(range(4, 260, 12))}, "top_p": 0.9}
    seen, data = [], prompts(18)
    trainer = build_trainer(folder, policy(), reward, False, {"train_dataset": data}, **machine() | settings)
    with trainer.sampler:
        trainer.train()
    assert sorted(gather_object(seen)) == sorted(data["prompt"])
    assert 0 < max(logged(trainer, "staleness/max")) <= 2
    assert max(logged(trainer, "rollout/logprob_gap")) < (BF16_GAP if ON_GPU else 1e-3)
    assert_trained_as_one(trainer)


def ranks_share_an_engine(folder):
    settings = machine() | SAMPLED | RATIO | {"top_p": 0.9, "vllm_tensor_parallel_size": 2}
    if ON_GPU:  # neither vLLM's own all-reduce nor its graphs work between two ranks of one card
        settings["engine_kwargs"] |= {"disable_custom_all_reduce": True, "enforce_eager": True}
    trainer = build_trainer(folder, policy(), half_flat, **settings)
    with trainer.sampler:
        trainer.train()
        assert_sampled_from_the_policy(trainer)


def a_rank_is_killed(folder):
    """It ends the launch."""

    def reward(trainer_state, **rows):
        if trainer_state.global_step and dist.get_rank():
            os.kill(os.getpid(), signal.SIGKILL)
        return half_flat(**rows)

    build_trainer(folder, policy(), reward, **machine() | SAMPLED | WITHOUT_AN_ENGINE).train()
