"""`GRPOConfig` and `GRPOTrainer`. Saved configs name this module, so they stay in it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any

import torch
import trl

from rollout import Completion, Prompt
from rollout.backends.resident.launching import between_launches
from rollout.config import check_whole
from rollout.memory.needs import TrainingNeeds
from rollout.model.check import Draw
from trainers import metrics
from trainers.compat import state as trl_state
from trainers.compat import trl as trl_compat
from trainers.compat.state import Writer
from trainers.compat.trl import SCORER, Generated, MicroBatch, flat_groups, is_overridden
from trainers.config import Arguments, option
from trainers.data.order import Place
from trainers.data.streams import Examples
from trainers.generation import open_groups
from trainers.generation.carry_over import CarryOver, table_batches
from trainers.generation.dynamic_sampling import DynamicSampling, Round
from trainers.generation.episodes import Episodes
from trainers.generation.resets import reset_beforehand, reset_in_turn
from trainers.generation.rewards import StreamedRewards
from trainers.replacing import replaced
from trainers.setup import staleness
from trainers.setup.choice import Choice
from trainers.trainer import Trainer

_IN_LOCKSTEP = (
    "`tool_workers` is ignored for tools, as turns are taken in lockstep. They are under tensor parallelism, "
    "where TRL generates by itself, and where a subclass replaces the loop or `_generate_single_turn`."
)
_NOT_STREAMED = (
    "`stream_rewards` is ignored, as a subclass may change what the reward functions get. "
    "It overrides `_generate_and_score_completions` or `_calculate_rewards`."
)


@dataclass
class GRPOConfig(Arguments, trl.GRPOConfig):
    """TRL's arguments, each with its meaning, and ours."""

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012

    dynamic_sampling: int = option(0, "The most extra rounds in which to replace groups whose rewards are all equal.")
    request_importance_ratio: bool = option(
        False, "Apply the importance ratio without `use_vllm=True`. Setting any of the ratio's fields sets this."
    )
    tool_workers: int = option(
        0, "Threads for synchronous tools and resets. With 0 they run on the trainer's, in turn."
    )
    stream_rewards: bool = option(False, "Call the reward functions on each group as it ends, not on the whole batch.")
    max_staleness: int = option(
        0, "For how many optimizer steps an unfinished group may be carried over. 0 is on-policy."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rounds = self.dynamic_sampling
        if rounds is True or not isinstance(rounds, int) or rounds < 0:
            raise ValueError(f"`dynamic_sampling` must be a number of extra rounds, such as 4, or 0; not {rounds!r}.")
        check_whole("tool_workers", self.tool_workers, 0)


class _Scored(Exception):
    """Ends a round of dynamic sampling."""


class _Tokenized(Exception):
    """Ends the making of a batch before anything is sampled."""


class GRPOTrainer(Trainer, trl.GRPOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`."""

    _config_class = GRPOConfig
    _streamed: tuple[StreamedRewards, Examples] | None = None
    _end_row: Callable[..., None] | None = None  # see `_generate`

    @wraps(trl.GRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dynamic_sampling = DynamicSampling(self.args)
        self._carry_over = CarryOver(self.args, self._warnings.warn)

    def _start_generation(self, choice: Choice | None) -> Choice | None:
        if staleness.max_staleness(self.args):
            staleness.check_trainer(self, choice.why_trl_generates if choice else "it has a vLLM server or engine")
        return super()._start_generation(choice)

    def _training_needs(self) -> TrainingNeeds:
        """Carried groups add rows. They add no cache: that is planned for rows that all reach the length limit."""
        needs = super()._training_needs()
        if not staleness.max_staleness(self.args):
            return needs
        rows = staleness.Schedule.of(self.args).open_groups * self.args.num_generations
        return replace(needs, rows=max(needs.rows or 0, rows), keeps_cache=True)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._carry_over.clear()

    def _prepare_inputs(self, generation_batch: Any) -> MicroBatch:
        """Under `max_staleness`, the groups that have ended take the place of the data loader's batch."""
        if not (self.sampler and self._carries_over and trl_compat.starts_batch(self)):
            return super()._prepare_inputs(generation_batch)
        carry_over, step = self._carry_over, self.state.global_step
        self._clock.enter("rollout")
        self._update.casts.clear()
        with super()._rollout():
            carry_over.top_up(self.sampler, self.state, self._first_batch, self._training_batches, self._sampler_rows)
            carry_over.finish_a_batch(self.sampler, step)
        inputs, finished = carry_over.hand_over(self.sampler, step, self._metrics["train"])
        with replaced(vars(self.vllm_generation), finished=finished):
            return super()._prepare_inputs(inputs)

    def _training_batches(self, first: int) -> Iterator[Examples | None]:
        if self._feed:
            return self._feed.numbered_from(first)
        return table_batches(self.get_train_dataloader(), trl_compat.micro_steps_per_batch(self.args), first)

    def _sampler_rows(self, inputs: Examples) -> list[Prompt]:
        """Collective. TRL's own way of making a batch, through any subclass, stopped once it has the prompts."""
        rows: list[Prompt] = []

        def tokenizing(prompts: list[Any]) -> None:
            rows.extend(self.vllm_generation.rows(*self._tokenize_prompts(prompts)))
            raise _Tokenized

        with replaced(self.__dict__, _generate=tokenizing), suppress(_Tokenized):
            self._generate_and_score_completions(copy.deepcopy(inputs))
        if len(rows) != len(inputs):
            staleness.refuse("A subclass makes its batches with other rows than the data loader's")
        return rows

    @contextmanager
    def _rollout(self) -> Iterator[None]:
        """While an extra round of dynamic sampling is decoded, the carried groups go on beside it."""
        with super()._rollout():
            sampler, step = self.sampler, self.state.global_step
            with self._carry_over.running(sampler, step) if sampler and self._carries_over else nullcontext():
                yield
            if self._streamed and self._end_row:  # a function may be using the sampler, and so the model
                self._clock.enter("reward")
                self._streamed[0].wait()
                self.accelerator.wait_for_everyone()
                self._clock.enter("rollout")

    @property
    def _carries_over(self) -> bool:
        return bool(staleness.max_staleness(self.args)) and self._mode == "train"

    def _make_batch(self, inputs: Examples) -> MicroBatch:
        """Under dynamic sampling, each round is TRL's own way of making a batch, stopped once it has the rewards.

        The chosen rows then go through it again, with their completions and rewards replayed, so that advantages,
        normaliser and logs are TRL's for those rows. Both stand in on the instance, in front of any subclass.
        """
        if not getattr(self.args, "dynamic_sampling", 0) or self._mode == "eval":
            return self._reset_and_make_batch(inputs)
        with metrics.as_one_rollout(self._metrics["train"]):
            chosen, rounds = self._dynamic_sampling.choose(inputs, self._feed or self.train_dataset, self._sample_round)
        self._log_rounds(chosen, rounds)
        inputs[:] = chosen.inputs

        def replay(prompts: list[Any]) -> Generated:
            self._clock.enter("update")
            prompts[:] = chosen.prompts  # TRL logs this list, to which environments have added new observations
            return chosen.generated

        with replaced(self.__dict__, _generate=replay, _calculate_rewards=lambda *_, **__: chosen.rewards):
            return self._reset_and_make_batch(inputs)

    def _reset_and_make_batch(self, inputs: Examples) -> MicroBatch:
        self._clock.enter("rollout")
        workers, loop = getattr(self.args, "tool_workers", 0), getattr(self, "async_loop", None)
        resets, are_final = trl_compat.coming_resets(self, inputs), trl_compat.keeps_inputs(self, GRPOTrainer)
        with reset_beforehand(resets, workers, loop) if are_final else reset_in_turn(resets, loop):
            if not getattr(self.args, "stream_rewards", False):
                return super()._make_batch(inputs)
            if not trl_compat.keeps_columns(self, GRPOTrainer):
                self._warnings.warn(_NOT_STREAMED)
                return super()._make_batch(inputs)
            start, size = self.args.process_index * len(inputs), trl_compat.group_size(self)
            rewards = StreamedRewards(
                self.reward_funcs, self.reward_func_names, loop, range(start, start + len(inputs)), size
            )
            try:
                with replaced(self.__dict__, _streamed=(rewards, inputs)):
                    return super()._make_batch(inputs)
            finally:
                rewards.cancel()

    def _generate(self, prompts: list[Any]) -> Any:
        if not self._streamed or not self.sampler or self.rollout_func or self._carries_over:
            return super()._generate(prompts)
        rewards, inputs = self._streamed

        def end_row(row: int, completion: Any, ids: list[int], is_sampling: Callable[[], bool]) -> None:
            rewards.end_row(partial(trl_compat.reward_arguments, self, inputs, prompts), row, completion, ids)
            if rewards.has_every_row:  # the rest come before TRL's next collective, as a function may have its own
                self._clock.enter("reward")
            rewards.work_while(lambda: rewards.has_every_row or is_sampling())

        def is_sampling() -> bool:  # the batch's call is recorded as it ends
            return all(len(draws) < len(prompts) for draws, _ in self.vllm_generation.calls)

        def end_only_turn(row: int, completion: Completion) -> None:
            end_row(row, trl_compat.as_completion(self, prompts, completion), completion.token_ids[:], is_sampling)

        on_row_end = None if self.tools or self.args.vllm_tensor_parallel_size > 1 else end_only_turn
        with replaced(self.__dict__, _end_row=end_row), replaced(vars(self.vllm_generation), on_row_end=on_row_end):
            return super()._generate(prompts)

    def _check(self, draws: list[Draw]) -> torch.Tensor:
        """What a tool or a reward function has sampled for itself is not trained on, so it may have any settings."""
        if self.vllm_generation.turns and trl_compat.keeps_rows(self):
            own = {id(turn) for turns in self.vllm_generation.turns for turn in turns}
            draws = [draw for draw in draws if id(draw.completion) in own]
        return super()._check(draws)

    def _calculate_rewards(
        self, inputs: Examples, prompts: list[Any], completions: list[Any], completion_ids_list: list[Any]
    ) -> Any:
        if not self._streamed or self._streamed[1] is not inputs:
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)

        def arguments_of(rows: range) -> dict[str, Any]:
            own = completions[rows.start : rows.stop], completion_ids_list[rows.start : rows.stop]
            return trl_compat.reward_arguments(self, inputs, prompts, rows, *own)

        self._clock.enter("reward")
        with replaced(self.__dict__, reward_funcs=self._streamed[0].finish(arguments_of, self._log_completion_extra)):
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)

    @cached_property
    def _episodes_processor(self) -> Any:
        """A tokenizer keeps one setting for truncation and padding, which a tool's own call could change meanwhile."""
        return copy.deepcopy(self.processing_class)

    def _tool_call_loop(self, *columns: Any, **named: Any) -> Any:
        workers, budget = getattr(self.args, "tool_workers", 0), self.max_completion_length or 0
        is_custom = is_overridden(self, "_generate_single_turn", "_tool_call_loop") or named
        if not self.sampler or self.args.vllm_tensor_parallel_size > 1 or is_custom:
            if workers:
                self._warnings.warn(_IN_LOCKSTEP)
            generation = vars(self.vllm_generation) if self.sampler else {}
            with replaced(generation, episode_tokens=budget):
                result = super()._tool_call_loop(*columns, **named)
            generation["turns"] = []
            return result
        episodes, calls = Episodes(self.sampler, workers), self.vllm_generation.calls
        loops, earlier = [], len(calls)
        _, prompt_ids, *_ = columns
        encode = between_launches()(trl_compat.tool_result_encoder(self, self._episodes_processor))
        for row, ids in enumerate(prompt_ids):
            generate = episodes.turns(row, len(ids) + budget)
            alone = trl_compat.for_one_row(self, row, episodes.sync_tool, generate, encode)
            own = [column and column[row : row + 1] for column in columns]
            loops.append(partial(super(GRPOTrainer, alone)._tool_call_loop, *own))
        end_row = self._end_row or (lambda *_: None)
        results = episodes.run(loops, lambda row, result, goes_on: end_row(row, result[1][0], result[2][0], goes_on))
        calls[earlier:] = [episodes.as_one_call(calls[earlier:])]
        for row, turns in enumerate(self.vllm_generation.turns):
            turns += episodes.completions(row)
        return trl_compat.join_tool_loops(results)

    def _sample_round(self, inputs: Examples) -> Round:
        generate, calculate_rewards, found = self._generate, self._calculate_rewards, dict[str, Any]()

        def generating(prompts: list[Any]) -> Any:
            found.update(prompts=prompts, generated=Generated(*generate(prompts)))
            return found["generated"]

        def scoring(*args: Any, **kwargs: Any) -> None:
            found["rewards"] = calculate_rewards(*args, **kwargs)
            raise _Scored

        # Only the chosen rows need the reference's and the old policy's logprobs.
        stand_ins = {"_generate": generating, "_calculate_rewards": scoring, SCORER: lambda *_, **__: (None,) * 3}
        with (
            replaced(self.__dict__, **stand_ins),
            suppress(_Scored),
        ):
            self._reset_and_make_batch(inputs)
        logs = dict(self._pending_extra_logs)
        self._pending_extra_logs.clear()
        return Round(inputs[:], **found, extra_logs=logs, flat=flat_groups(self, found["rewards"]).tolist())

    def _log_rounds(self, chosen: Round, rounds: list[Round]) -> None:
        log, rewards = self._metrics["train"], rounds[0].rewards
        rewards = (rewards * self.reward_weights.to(rewards.device))[~rewards.isnan().all(1)].nansum(1)
        log["dynamic_sampling/sampled_reward"].append(rewards.mean().item())
        log["dynamic_sampling/discarded"].append(1 - 1 / len(rounds))
        log["dynamic_sampling/extra_rounds"].append(len(rounds) - 1)
        self._pending_extra_logs.update(chosen.extra_logs)
        completions, tool_masks = chosen.generated.completion_ids, chosen.generated.tool_mask
        ends = [*self.eos_token_ids, self._tokenizer.pad_token_id]
        lengths = [sum(mask) for mask in tool_masks] if tool_masks else [len(ids) for ids in completions]
        own = torch.tensor([lengths, [ids[-1] in ends for ids in completions]], device=self.accelerator.device)
        metrics.log_lengths(log, *self.accelerator.gather(own.T.contiguous()).float().T)

    def _find_place(self, checkpoint: Path) -> Place | None:
        if not self.args.ignore_data_skip:
            open_groups.load(checkpoint, self.args)  # refuses them before any weight is loaded
        return super()._find_place(checkpoint)

    def _own_writers(self) -> list[Writer]:
        needs_batch = trl_state.is_inside_batch(self) and not trl_state.can_save_batch(self)
        groups = self._carry_over.writers(self.state.global_step, needs_batch)
        return [*super()._own_writers(), *self._dynamic_sampling.writers(), *groups]

    def _load_own_state(self, checkpoint: str | None) -> None:
        super()._load_own_state(checkpoint)
        self._dynamic_sampling.load(checkpoint)
        self._carry_over.load(checkpoint)
