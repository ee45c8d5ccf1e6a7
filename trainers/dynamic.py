"""Dynamic sampling, as in DAPO: groups whose rewards are all equal are replaced with groups of fresh prompts.

Each round is TRL's own way of making a batch, stopped once it has the rewards. The chosen rows then go through it
again, with their completions and rewards replayed, so that advantages, normaliser and logs are TRL's for those rows.
"""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset

from trainers.base import MixinBase
from trainers.batches import Batch, flat_groups
from trainers.rounds import Generated, Replay, Round, fill

_STATE_FILE, _STATE_FORMAT = "dynamic_sampling.json", 1


@dataclass
class DynamicSamplingArguments:
    dynamic_sampling: int = field(
        default=0,
        metadata={"help": "The most extra rounds of sampling in which to replace groups whose rewards are all equal."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        rounds = self.dynamic_sampling
        if rounds is True or not isinstance(rounds, int) or rounds < 0:
            raise ValueError(f"`dynamic_sampling` must be a number of extra rounds, such as 4, or 0; not {rounds!r}.")


class _Scored(Exception):
    """Ends a round."""


class DynamicSamplingMixin(MixinBase):
    _round: Round | None = None
    _replay: Replay | None = None
    _fresh: Iterator[dict[str, Any]] | None = None
    _fresh_drawn = 0

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        extra_rounds = getattr(self.args, "dynamic_sampling", 0)
        if not extra_rounds or not self.model.training:
            return super()._generate_and_score_completions(inputs)
        metrics, columns = self._metrics["train"], list(inputs[0])
        earlier = {key: len(values) for key, values in metrics.items()}
        rounds = [self._sample_round(inputs)]
        while True:
            sources = fill([sampled.flat for sampled in rounds], self.num_generations, len(inputs))
            if len(rounds) > extra_rounds or not any(rounds[at].flat[group] for at, group in sources):
                break
            rounds.append(self._sample_round(self._fresh_rows(columns, len(inputs))))
        self._replay = replay = Replay(rounds, sources, self.num_generations, self.accelerator.process_index)
        if replay.supports:
            self.vllm_generation.supports["train"] = replay.supports
        self._pending_extra_logs.update(replay.extra_logs)
        self._log_rounds(rounds, earlier)
        self._log_lengths(replay)
        try:
            return super()._generate_and_score_completions(replay.inputs)
        finally:
            self._replay = None

    def _sample_round(self, inputs: list[dict[str, Any]]) -> Round:
        self._round = sampled = Round(inputs)
        try:
            with suppress(_Scored):
                super()._generate_and_score_completions(inputs)
        finally:
            self._round = None
        sampled.flat = flat_groups(self, sampled.rewards).tolist()
        sampled.extra_logs = dict(self._pending_extra_logs)
        self._pending_extra_logs.clear()
        return sampled

    def _generate(self, prompts: list[Any]) -> Any:
        if self._replay:
            prompts[:] = self._replay.prompts  # TRL logs this list, to which environments have added new observations
            return self._replay.generated
        generated = super()._generate(prompts)
        if self._round:
            self._round.prompts, self._round.generated = prompts, Generated(*generated)
            if self.sampler and self._round.generated.sampling_mask:
                self._round.supports = self.vllm_generation.supports["train"]
        return generated

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        if self._round:  # only the chosen rows need the reference's and the old policy's logprobs
            return None, None, None
        return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._replay:
            return self._replay.rewards
        rewards = super()._calculate_rewards(*args, **kwargs)
        if self._round:
            self._round.rewards = rewards
            raise _Scored
        return rewards

    def _fresh_rows(self, columns: list[str], count: int) -> list[dict[str, Any]]:
        """This rank's share of a batch. Every rank reads the same stream."""
        self._fresh = self._fresh or itertools.islice(
            _shuffled(self.train_dataset, self.args.seed), self._fresh_drawn, None
        )
        size, start = self.num_generations, count * self.accelerator.process_index
        prompts = list(itertools.islice(self._fresh, count * self.accelerator.num_processes // size))
        self._fresh_drawn += len(prompts)
        return [{name: prompts[row // size].get(name) for name in columns} for row in range(start, start + count)]

    def _log_rounds(self, rounds: list[Round], earlier: dict[str, int]) -> None:
        """Leave one value of each of the sampler's metrics for the batch, as there is without dynamic sampling."""
        metrics = self._metrics["train"]
        for key, values in metrics.items():
            start = earlier.get(key, 0)
            if key.startswith("completions/"):
                del values[start:]
            elif key.startswith("rollout/") and values[start:]:
                combine: Any = max if key.endswith("_gib") else fmean if key.endswith("_share") else sum
                values[start:] = [combine(values[start:])]
        rewards = rounds[0].rewards
        rewards = (rewards * self.reward_weights.to(rewards.device))[~rewards.isnan().all(1)].nansum(1)
        metrics["dynamic_sampling/sampled_reward"].append(rewards.mean().item())
        metrics["dynamic_sampling/discarded"].append(1 - 1 / len(rounds))
        metrics["dynamic_sampling/extra_rounds"].append(len(rounds) - 1)

    def _log_lengths(self, replay: Replay) -> None:
        """TRL measures completions as it samples them, which would describe the discarded ones too."""
        completions, tool_masks = replay.generated.completion_ids, replay.generated.tool_mask
        ends = [*self.eos_token_ids, self._tokenizer.pad_token_id]
        own = [sum(mask) for mask in tool_masks] if tool_masks else [len(ids) for ids in completions]
        local = torch.tensor([own, [ids[-1] in ends for ids in completions]], device=self.accelerator.device)
        lengths, ended = self.accelerator.gather(local.T.contiguous()).float().T
        metrics = self._metrics["train"]
        metrics["completions/clipped_ratio"].append(1 - ended.mean().item())
        terminated = lengths[ended > 0] if ended.any() else lengths.new_zeros(1)
        for name, values in {"length": lengths, "terminated_length": terminated}.items():
            for statistic in ("mean", "min", "max"):
                metrics[f"completions/{statistic}_{name}"].append(getattr(values, statistic)().item())

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._fresh_drawn and self.args.should_save:
            state = {"format": _STATE_FORMAT, "prompts_drawn": self._fresh_drawn}
            Path(output_dir, _STATE_FILE).write_text(json.dumps(state))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self._fresh, self._fresh_drawn = None, 0
        if checkpoint and (file := Path(checkpoint, _STATE_FILE)).exists():
            state = json.loads(file.read_text())
            if state["format"] != _STATE_FORMAT:
                raise ValueError(f"{file} has format {state['format']}, which needs a later release.")
            self._fresh_drawn = state["prompts_drawn"]


def _shuffled(data: Any, seed: int) -> Iterator[dict[str, Any]]:
    """The rows for ever, in other orders than the data loader's."""
    options = {"keep_in_memory": True} if isinstance(data, Dataset) else {}
    for epoch in itertools.count(1):
        yield from data.shuffle(seed=seed + (epoch << 32), **options)
