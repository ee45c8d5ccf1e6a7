"""`GRPOConfig` and `GRPOTrainer`. Saved configs name this module, so they stay in it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
import trl

from trainers import metrics
from trainers.config import Arguments, option
from trainers.dynamic_sampling import DynamicSampling, Examples, Round
from trainers.replacing import replaced
from trainers.trainer import Trainer
from trainers.trl_compat import SCORER, Generated, MicroBatch, flat_groups


@dataclass
class GRPOConfig(Arguments, trl.GRPOConfig):
    """TRL's arguments, each with its meaning, and ours."""

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012

    dynamic_sampling: int = option(0, "The most extra rounds in which to replace groups whose rewards are all equal.")
    request_importance_ratio: bool = option(
        False, "Apply the importance ratio without `use_vllm=True`. Setting any of the ratio's fields sets this."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rounds = self.dynamic_sampling
        if rounds is True or not isinstance(rounds, int) or rounds < 0:
            raise ValueError(f"`dynamic_sampling` must be a number of extra rounds, such as 4, or 0; not {rounds!r}.")


class _Scored(Exception):
    """Ends a round of dynamic sampling."""


class GRPOTrainer(Trainer, trl.GRPOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`."""

    _config_class = GRPOConfig

    @wraps(trl.GRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dynamic_sampling = DynamicSampling(self.args)

    def _make_batch(self, inputs: Examples) -> MicroBatch:
        """Under dynamic sampling, each round is TRL's own way of making a batch, stopped once it has the rewards.

        The chosen rows then go through it again, with their completions and rewards replayed, so that advantages,
        normaliser and logs are TRL's for those rows. Both stand in on the instance, in front of any subclass.
        """
        if not getattr(self.args, "dynamic_sampling", 0) or self._mode == "eval":
            return super()._make_batch(inputs)
        with metrics.as_one_rollout(self._metrics["train"]):
            chosen, rounds = self._dynamic_sampling.choose(inputs, self.train_dataset, self._sample_round)
        self._log_rounds(chosen, rounds)
        inputs[:] = chosen.inputs

        def replay(prompts: list[Any]) -> Generated:
            self._clock.enter("update")
            prompts[:] = chosen.prompts  # TRL logs this list, to which environments have added new observations
            return chosen.generated

        with replaced(self.__dict__, _generate=replay, _calculate_rewards=lambda *_, **__: chosen.rewards):
            return super()._make_batch(inputs)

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
            super()._make_batch(inputs)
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

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self._dynamic_sampling.save(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self._dynamic_sampling.load(checkpoint)
