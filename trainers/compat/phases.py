"""TRL makes a batch in one long method. These functions run a part of it, as if it had been cut into phases.

Each runs the whole method, so that a user's subclass has its say, with stand-ins that stop it or give it earlier
results. They stand on the instance, and so in front of any subclass.
"""

import copy
from bisect import bisect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from rollout.images import are_equal, images_in
from rollout.prompts import CONTINUING, is_unfinished
from trainers.compat.batches import Examples, MicroBatch, copied, with_shared_images
from trainers.compat.overrides import SCORER, is_overridden, is_overridden_in_class
from trainers.replacing import replaced


class Generated(NamedTuple):
    """What `GRPOTrainer._generate` returns. All but `extra_fields` have an item for each row, or none at all."""

    prompt_ids: Any
    completion_ids: Any
    tool_mask: Any
    completions: Any
    logprobs: Any
    sampling_mask: Any
    extra_fields: Any
    images: Any


class Scored(NamedTuple):
    """A batch that has been sampled and rewarded. `rewards` covers all ranks, and the rest this rank's rows."""

    inputs: Examples
    prompts: list[Any]
    generated: Generated
    extra_logs: dict[str, list[Any]]
    rewards: torch.Tensor  # [rows, reward functions]


class Phases:
    def __init__(
        self,
        trainer: Any,
        make_batch: Callable[[Examples], MicroBatch] | None = None,
        around: Callable[[Examples], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """Inside the trainer's own method, pass the one that it overrides, and the context for each run of that."""
        self._trainer, self._around = trainer, around
        self._make_batch = make_batch or trainer._generate_and_score_completions

    def tokenize(self, inputs: Examples) -> tuple[list[list[int]], Any]:
        """Collective. Returns the rows' prompt ids and images, and samples nothing."""

        def stop(prompts: list[Any]) -> None:
            raise _Stop(self, self._trainer._tokenize_prompts(prompts))

        return self._run(copy.deepcopy(inputs), _generate=stop)

    def sample_and_score(self, inputs: Examples) -> Scored:
        """Collective. It computes no logprobs and no advantages, and leaves the rows out of the completions table."""
        trainer, sampled = self._trainer, list[Any]()
        generate, calculate_rewards = trainer._generate, trainer._calculate_rewards

        def sample(prompts: list[Any]) -> Generated:
            sampled[:] = prompts, Generated(*generate(prompts))
            return sampled[1]

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Stop(self, calculate_rewards(*args, **kwargs))

        rewards = self._run(inputs, _generate=sample, _calculate_rewards=stop, **{SCORER: lambda *_, **__: (None,) * 3})
        logs = dict(trainer._pending_extra_logs)
        trainer._pending_extra_logs.clear()
        return Scored(inputs[:], sampled[0], sampled[1], logs, rewards)

    def build_batch(self, scored: Scored, then: Callable[[], None] = lambda: None) -> MicroBatch:
        """Collective. Its logprobs, advantages, normaliser and logs are those that TRL gives for these rows.

        `then` is called where sampling would have ended.
        """

        def replay(prompts: list[Any]) -> Generated:
            prompts[:] = scored.prompts  # TRL logs this list, to which environments have added new observations
            then()
            return scored.generated

        self._trainer._pending_extra_logs.update(scored.extra_logs)
        return self._run(scored.inputs, _generate=replay, _calculate_rewards=lambda *_, **__: scored.rewards)

    def _run(self, inputs: Examples, **stand_ins: Any) -> Any:
        try:
            with replaced(vars(self._trainer), **stand_ins), self._around(inputs):
                return self._make_batch(inputs)
        except _Stop as stop:
            if stop.args[0] is not self:  # one phase may run inside another
                raise
            return stop.args[1]


class _Stop(Exception):
    """Ends a phase. Its arguments are the `Phases` that runs it, and its result."""


def sharing_images(trainer: Any, prompts: list[Any]) -> list[Any]:
    """Returns the prompts for TRL's `_generate`, which copies them all. A user's code in there gets each row's own."""
    may_draw = getattr(trainer, "rollout_func", None) or is_overridden(trainer, "_tokenize_prompts", "_tool_call_loop")
    return prompts if may_draw or is_overridden_in_class(trainer, "_generate") else with_shared_images(prompts)


def tokenize_each_once(trainer: Any, tokenize: Callable[..., Any], prompts: list[Any]) -> tuple[Any, Any]:
    """TRL's `_tokenize_prompts`, once for each run of equal prompts. An environment's tools are part of its prompt."""
    environments = getattr(trainer, "_batch_environments", None) or [None] * len(prompts)
    if len(environments) != len(prompts):
        return tokenize(prompts)
    rows = list(zip(prompts, environments, strict=True))
    starts = [at for at, row in enumerate(rows) if not at or not are_equal(row, rows[at - 1])]
    # A processor joins the pixels of a call's images, in arrays that take several times as long to allocate as to fill.
    has_images = any(isinstance(prompt, list) and images_in(prompt) for prompt in prompts)
    ids, images = list[list[int]](), list[list[Any]]()
    with _continuing(trainer, prompts):
        for call in [[at] for at in starts] if has_images else [starts]:
            with replaced(vars(trainer), _batch_environments=[environments[at] for at in call]):
                own_ids, own_images = tokenize([prompts[at] for at in call])
            ids += own_ids
            # TRL makes the loss's pixels after the rewards, which may draw on a row's image.
            images += copied(own_images) or [[] for _ in call]
    sources = [bisect(starts, at) - 1 for at in range(len(rows))]
    return [list(ids[run]) for run in sources], [list(images[run]) for run in sources] if any(images) else None


def _continuing(trainer: Any, prompts: list[Any]) -> AbstractContextManager[None]:
    """Inside, a chat that asks to be continued is. TRL has every chat's last message closed, and a new one opened."""
    if not any(map(is_unfinished, prompts)):
        return nullcontext()
    processor, render = copy.copy(trainer.processing_class), trainer.processing_class.apply_chat_template

    def render_each(conversation: list[Any], **options: Any) -> dict[str, list[Any]]:
        rows = [render([chat], **options | (CONTINUING if is_unfinished(chat) else {})) for chat in conversation]
        return {"input_ids": [row["input_ids"][0] for row in rows]}

    processor.apply_chat_template = render_each
    return replaced(vars(trainer), processing_class=processor)


def longest_row(generated: Any) -> int:
    """Returns the most tokens of a prompt and its completion, from what any trainer's `_generate` returns."""
    return max((len(prompt) + len(ids) for prompt, ids in zip(*generated[:2], strict=True)), default=0)
