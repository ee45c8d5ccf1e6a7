"""Checks that stop training before it learns from wrong data, and warnings for a run that cannot learn."""

import json
import logging
import zlib
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset

from trainers.compat.configs import with_groups

logger = logging.getLogger(__name__)
_IDLE_BATCHES = 5


def check_groups(inputs: list[dict[str, Any]], group_size: int) -> None:
    """Collective. Advantages compare adjacent rows over all ranks, so those must share a prompt."""
    texts = [json.dumps(row.get("prompt"), default=lambda part: type(part).__name__) for row in inputs]
    keys = gather_object([zlib.crc32(text.encode()) for text in texts])
    for row, key in enumerate(keys):
        if key != keys[first := row - row % group_size]:
            raise ValueError(
                f"Rows {first} and {row} of the batch are in one group but have different prompts, so their rewards "
                f"cannot be compared. The data loader must give each prompt {group_size} times running, unchanged."
            )


def note_split_groups(args: Any) -> str | None:
    """Each engine samples a run of adjacent rows, so groups are whole if the group's size divides its length."""
    rows = args.generation_batch_size // args.world_size * args.vllm_tensor_parallel_size
    if rows % args.num_generations == 0:
        return None
    return (
        f"Each engine samples {rows} rows, so some groups of {args.num_generations} are split over several, which "
        "is slower. Make `per_device_train_batch_size` times `steps_per_generation` a multiple of `num_generations`."
    )


class Warnings:
    """Each is given once, by the main process."""

    def __init__(self, args: Any) -> None:
        self._args, self._given = args, set[str]()
        self._idle, self._has_learnt = 0, False

    def before_training(self, trainer: Any) -> None:
        args, model, data = with_groups(self._args), trainer.model, trainer.train_dataset
        reward_weights: Any = getattr(trainer, "reward_weights", None)  # distillation has none
        has_rewards, has_own_optimizer = reward_weights is not None, trainer.optimizer is not None
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError(
                "No parameter of the model requires a gradient. If you loaded an adapter, pass `is_trainable=True`."
            )
        options = {"top_k": args.top_k} | (args.generation_kwargs or {})
        prompts = args.generation_batch_size // args.num_generations
        causes = {
            "`learning_rate` is 0": args.learning_rate == 0 and not has_own_optimizer,
            "every reward weight is 0": has_rewards and not reward_weights.any(),
            "sampling is greedy, so a group's completions are all the same": (
                has_rewards and (options["top_k"] == 1 or options.get("do_sample") is False)
            ),
            f"the data has fewer than the {prompts} prompts of one batch": (
                isinstance(data, Dataset) and len(data) < prompts
            ),
        }
        for cause in filter(causes.get, causes):
            self.warn(f"This run cannot learn: {cause}.")

    def after_batch(self, has_gradient: bool) -> None:
        self._idle, self._has_learnt = 0 if has_gradient else self._idle + 1, self._has_learnt or has_gradient
        if self._idle == _IDLE_BATCHES:
            self._warn_of_idle_batches()

    def after_training(self) -> None:
        if self._idle and not self._has_learnt:
            self._warn_of_idle_batches()

    def after_pass(self, least_ratios: list[float]) -> None:
        if least_ratios and least_ratios[-1] < 0.5 and self._args.vllm_importance_sampling_mode.startswith("sequence"):
            self.warn(
                "The importance ratio left some rows with less than half their weight. It is a product over the whole "
                "sequence, so it shrinks or drops long completions most. "
                'Set `vllm_importance_sampling_mode="token_truncate"`.'
            )

    def before_rollout(self, max_completion_length: int | None, max_tokens: int) -> None:
        if max_completion_length not in (self._args.max_completion_length, max_tokens):
            self.warn(
                "`trainer.max_completion_length` has changed, but as in TRL that alone does not reach generation. "
                "Set `trainer.generation_config.max_new_tokens` too."
            )

    def _warn_of_idle_batches(self) -> None:
        masks = self._args.mask_truncated_completions
        self.warn(
            "This run is not learning: in every recent group, the rewards were all equal"
            + ", or `mask_truncated_completions` masked every row" * masks
            + ". Check the reward functions, and that `max_completion_length` leaves room for an answer."
        )

    def warn(self, text: str) -> None:
        if text not in self._given and self._args.process_index == 0:
            logger.warning("%s", text)
        self._given.add(text)
