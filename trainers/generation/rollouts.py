"""Making a trainer's rollouts: what happens around TRL's own steps of sampling and rewarding a batch."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from rollout import Completion, Constraint, Prompt
from trainers.compat import backend, state
from trainers.compat.batches import Examples, MicroBatch
from trainers.compat.configs import is_distillation, is_grpo
from trainers.compat.overrides import SCORER, is_overridden, is_overridden_in_class, keeps_columns, keeps_inputs
from trainers.compat.phases import Phases
from trainers.compat.rewards import as_completion, group_size
from trainers.compat.tools import coming_resets
from trainers.generation.agents import Agents, agent_reward
from trainers.generation.carry_over import CarryOver, training_batches
from trainers.generation.checking import check_rollout
from trainers.generation.episodes import run_episodes
from trainers.generation.failures import Failures, mask_unscored, settle_scores
from trainers.generation.record import Rollout
from trainers.generation.resets import reset_beforehand, reset_in_turn
from trainers.generation.rewards import StreamedRewards
from trainers.generation.sampling_masks import SamplingMasks
from trainers.generation.several_rows import joined, read_episodes
from trainers.generation.starting import fall_back
from trainers.metrics import StepClock
from trainers.replacing import replaced
from trainers.setup import staleness
from trainers.setup.constraints import cell_constraint
from trainers.setup.guards import Warnings, check_groups
from trainers.setup.settings import added

_IN_LOCKSTEP = (
    "`tool_workers` is ignored for tools, as turns are taken in lockstep. They are under tensor parallelism, "
    "where TRL generates by itself, and where a subclass replaces the loop or `_generate_single_turn`."
)
_NOT_STREAMED = (
    "`stream_rewards` is ignored, as a subclass may change what the reward functions get. "
    "It overrides `_generate_and_score_completions` or `_calculate_rewards`."
)


class _AfterOptimizerStep(TrainerCallback):
    """A request may be open across the step, and the next call must not join it on the old weights."""

    def __init__(self, trainer: Callable[[], Any]) -> None:
        self._trainer = trainer

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if sampler := self._trainer().sampler:
            sampler.next_version()


class Rollouts:
    """Its methods are collective, and stand in the order in which a step calls them."""

    def __init__(self, trainer: Any, ours: type, masks: SamplingMasks, clock: StepClock, warnings: Warnings) -> None:
        """`ours` is the class whose hooks call this one. The trainer is held weakly, so that dropping it frees all."""
        self._held, self._ours, self._args = weakref.ref(trainer), ours, trainer.args
        self.masks, self._clock, self._warnings = masks, clock, warnings
        self.carry_over = CarryOver(trainer.args, warnings.warn)
        self.current = Rollout()
        self.callback = _AfterOptimizerStep(self._held)
        self._masks_step = -1
        self._failures = Failures(trainer.args)
        self.agents = Agents(trainer, self._failures) if trainer.agent_func else None

    def next_inputs(self, loaded: Examples) -> Examples:
        """Returns the rows of the next batch. Under `max_staleness` they are the groups that have ended."""
        trainer = self._trainer
        self.masks.clear("eval")
        if not (self._carries_over and state.starts_batch(trainer)):
            return loaded
        self._clock.enter("rollout")
        trainer._update.release()
        step = trainer.state.global_step
        with self._on_current_weights(Rollout()):
            batches = partial(training_batches, trainer)
            self.carry_over.top_up(trainer.sampler, trainer.state, trainer._first_batch, batches, self._sampler_rows)
            self.carry_over.finish_a_batch(trainer.sampler, step)
        inputs, finished = self.carry_over.hand_over(trainer.sampler, step, state.metrics_of(trainer))
        self.current = Rollout(finished=finished)
        return inputs

    @contextmanager
    def round(self, inputs: Examples) -> Iterator[None]:
        """Around TRL's making of one batch. It starts that batch's record, and resets its environments."""
        trainer = self._trainer
        self._clock.enter("rollout")
        if state.mode(trainer) == "train" and not is_distillation(self._args):
            check_groups(inputs, trainer.num_generations)
        finished = None if self.current.has_begun else self.current.finished
        prompts, rewards = [row.get("prompt") for row in inputs], self._streamed_rewards(inputs)
        self.current = rollout = Rollout(self._constraints(inputs), prompts, finished, rewards, inputs)
        try:
            with self._resetting(inputs), self._logging_images(inputs):
                yield
        finally:
            if rollout.rewards:
                rollout.rewards.cancel()
            rollout.rewards, rollout.prompts, rollout.inputs = None, [], []
            rollout.constraints.clear()  # a later rollout of this round shares the list

    @contextmanager
    def sampling(self, prompts: list[Any]) -> Iterator[None]:
        """Around TRL's generation. Inside, the sampler is awake and holds the current weights."""
        trainer = self._trainer
        if self.current.has_begun:  # a subclass makes its batch in a way of its own, or samples it again
            self.current = Rollout(self.current.constraints, self.current.prompts, inputs=self.current.inputs)
        rollout = self.current
        rollout.has_begun = True
        self._drop_old_masks()
        if rollout.finished:
            trainer.vllm_generation.rollout = rollout
            yield
            return
        with self._on_current_weights(rollout), ExitStack() as stack:
            if self._carries_over:  # the carried groups go on beside an extra round of dynamic sampling
                stack.enter_context(self.carry_over.running(trainer.sampler, trainer.state.global_step))
            elif rollout.rewards and trainer.sampler and not trainer.rollout_func:
                stack.enter_context(self._rewarding_rows(rollout, rollout.rewards, prompts))
            yield

    def reading_episodes(self) -> AbstractContextManager[None]:
        """Inside, TRL gets one row for each episode that a `rollout_func` gives as several."""
        trainer, rollout = self._trainer, self.current
        if not (rollout_func := getattr(trainer, "rollout_func", None)):
            return nullcontext()

        def read(*args: Any) -> Any:
            output = rollout_func(*args)
            rollout.episodes = read_episodes(output)
            if any(len(episode.prompts) > 1 for episode in rollout.episodes):
                self._check_can_fold(rollout.inputs)
            return {**output, **joined(rollout.episodes)} if rollout.episodes else output

        return replaced(vars(trainer), rollout_func=read)

    def tool_loop(self, trl_loop: Callable[..., Any], columns: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Runs each row's tool turns at its own pace, or else all rows' in lockstep, with `trl_loop`."""
        trainer, rollout, workers = self._trainer, self.current, getattr(self._args, "tool_workers", 0)
        is_custom = named or is_overridden(trainer, "_generate_single_turn", "_tool_call_loop")
        if trainer.sampler and is_grpo(self._args) and self._args.vllm_tensor_parallel_size == 1 and not is_custom:
            return run_episodes(trainer, self._ours, rollout, self._tool_processor, columns)
        if workers:
            self._warnings.warn(_IN_LOCKSTEP)
        rollout.episode_tokens = trainer.max_completion_length or 0
        result = trl_loop(*columns, **named)
        rollout.turns = []
        return result

    def check(self, output: Any) -> Any:
        """Checks and logs what TRL's generation has returned. Returns it as the loss should see it."""
        if self._trainer.sampler:
            output = check_rollout(self._trainer, self.current, output, self.masks, self._warnings.warn)
        self._clock.enter("update")
        return output

    @contextmanager
    def rewarding(self, inputs: Examples, prompts: list[Any], completions: list[Any], ids: list[Any]) -> Iterator[None]:
        """Around TRL's call of the reward functions. Those that were streamed answer with what they have found."""
        trainer, streamed = self._trainer, self.current.rewards
        self._clock.enter("reward")
        if streamed and streamed.inputs is inputs:
            functions = streamed.finish(prompts, completions, ids)
        else:
            functions = self._reward_funcs()
        with replaced(vars(trainer), reward_funcs=functions):
            yield
        self.finish_open_requests()
        self._clock.enter("update")

    def settle(self, scores: Any) -> Any:
        """Takes all ranks' rewards, and returns them without those of the rows that have failed."""
        trainer = self._trainer
        names, log = trainer.reward_func_names, state.metrics_of(trainer)
        if self._failures.are_tolerated:
            self._failures.check_progress(scores, names)
        self.current.scores = settle_scores(scores, names, self._failures.are_tolerated, log)
        return self.current.scores

    def leave_out_failed(self, batch: MicroBatch, scores: Any) -> None:
        if self._failures.are_tolerated and scores is not None:
            mask_unscored(batch, scores, self._args.process_index)

    def finish_open_requests(self) -> None:
        """A callback or a reward may leave some. Under the Transformers decoder they also flip `model.training`."""
        if self._trainer.sampler:
            self._trainer.sampler.finish_open_requests()

    def next_version(self) -> None:
        """Tells the sampler that the policy may have changed."""
        if self._trainer.sampler:
            self._trainer.sampler.next_version()

    def clear(self) -> None:
        """Call it when training has ended."""
        self.next_version()
        self.carry_over.clear()
        if self.agents:
            self.agents.close()
        self.current = Rollout()

    @property
    def _trainer(self) -> Any:
        return self._held()

    @property
    def _carries_over(self) -> bool:
        return bool(staleness.max_staleness(self._args)) and state.mode(self._trainer) == "train"

    @cached_property
    def _tool_processor(self) -> Any:
        """A tokenizer keeps one setting for truncation and padding, which a tool's own call could change meanwhile."""
        return copy.deepcopy(self._trainer.processing_class)

    @contextmanager
    def _on_current_weights(self, rollout: Rollout) -> Iterator[None]:
        trainer = self._trainer
        # A job of many ranks finds out only now, and a callback may have changed the model or how it samples.
        while trainer.sampler and (
            error := trainer.sampler.why_not_served() or trainer.vllm_generation.why_not_served()
        ):
            fall_back(trainer, trainer.vllm_generation.settings, error)
        if not trainer.sampler:
            yield
            return
        with trainer.vllm_generation.sampling(rollout, training=state.mode(trainer) == "train"):
            if trainer.vllm_generation.has_new_stops:
                backend.count_as_ended(trainer, [backend.AnyLastToken()])
            self._warnings.before_rollout(trainer.max_completion_length, trainer.sampler.default_sampling.max_tokens)
            backend.note_synced(trainer)
            yield

    def _sampler_rows(self, inputs: Examples) -> list[Prompt]:
        prompts, images = Phases(self._trainer).tokenize(inputs)
        if len(prompts) != len(inputs):
            staleness.refuse("A subclass makes its batches with other rows than the data loader's")
        return self._trainer.vllm_generation.rows(prompts, images, self._constraints(inputs))

    def _constraints(self, inputs: Examples) -> list[Constraint | None]:
        column = added(self._args, "constraint_column")
        return [cell_constraint(row[column], column, at) for at, row in enumerate(inputs)] if column else []

    def _check_can_fold(self, inputs: Examples) -> None:
        trainer = self._trainer
        problems = {
            "TRL's own code generates": not trainer.sampler,
            "the trainer has `tools` of its own": trainer.tools,
            "the data has images": any(row.get("image") is not None or row.get("images") for row in inputs),
            f"a subclass overrides `{SCORER}`": is_overridden_in_class(trainer, SCORER),
        }
        if problem := next(filter(problems.get, problems), None):
            raise ValueError(f"An episode has several rows, which cannot be trained on here, because {problem}.")

    def _reward_funcs(self) -> list[Any]:
        """The trainer's own list, unless failures are tolerated."""
        trainer, guard = self._trainer, self._failures.guard
        if not self._failures.are_tolerated:
            return trainer.reward_funcs
        named = zip(trainer.reward_funcs, trainer.reward_func_names, strict=True)
        return [one if one is agent_reward else guard(one, name, group_size(trainer)) for one, name in named]

    def _streamed_rewards(self, inputs: Examples) -> StreamedRewards | None:
        if not getattr(self._args, "stream_rewards", False):
            return None
        if keeps_columns(self._trainer, self._ours):
            return StreamedRewards(self._trainer, inputs, self._reward_funcs())
        self._warnings.warn(_NOT_STREAMED)
        return None

    def _resetting(self, inputs: Examples) -> AbstractContextManager[None]:
        trainer = self._trainer
        if not is_grpo(self._args):
            return nullcontext()
        resets, loop = coming_resets(trainer, inputs), getattr(trainer, "async_loop", None)
        if keeps_inputs(trainer, self._ours):
            return reset_beforehand(resets, getattr(self._args, "tool_workers", 0), loop)
        return reset_in_turn(resets, loop)

    def _logging_images(self, inputs: Examples) -> AbstractContextManager[None]:
        """TRL gathers a batch's images for its log only on the ranks that have some, and so would wait for ever."""
        if self._args.world_size == 1 or is_distillation(self._args) or not inputs[0].keys() & {"image", "images"}:
            return nullcontext()
        kinds = gather_object([{bool(row.get("images")) or row.get("image") is not None for row in inputs}])
        self._trainer._update.has_mixed_images |= len(set().union(*kinds)) > 1
        if all(True in own for own in kinds):
            return nullcontext()
        return replaced(vars(self._trainer), log_multimodal=False)

    def _drop_old_masks(self) -> None:
        """Those of the last training batch go when the next is first sampled for."""
        trainer = self._trainer
        is_new_step = state.micro_step(trainer) != self._masks_step
        if state.mode(trainer) == "train" and state.starts_batch(trainer) and is_new_step:
            self.masks.clear("train")
            self._masks_step = state.micro_step(trainer)

    @contextmanager
    def _rewarding_rows(self, rollout: Rollout, rewards: StreamedRewards, prompts: list[Any]) -> Iterator[None]:
        """Inside, each group is rewarded as soon as its rows have ended."""
        trainer = self._trainer
        rewards.begin(prompts, on_last_row=partial(self._clock.enter, "reward"))

        def is_sampling() -> bool:  # the batch's call is recorded as it ends
            return all(len(draws) < len(prompts) for draws, _ in rollout.calls)

        def end_only_turn(row: int, completion: Completion) -> None:
            rewards.end_row(row, as_completion(trainer, prompts, completion), completion.token_ids[:], is_sampling)

        if not trainer.tools and self._args.vllm_tensor_parallel_size == 1:
            rollout.on_row_end = end_only_turn
        try:
            yield
        finally:
            rollout.on_row_end = None
        self._clock.enter("reward")
        rewards.wait()  # a function may be using the sampler, and so the model
        self.finish_open_requests()  # a barrier may wait for the whole device, which would break a graph's capture
        trainer.accelerator.wait_for_everyone()
        self._clock.enter("rollout")
