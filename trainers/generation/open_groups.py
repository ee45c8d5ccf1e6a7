"""A group that has been started and not yet trained on, and the file in which a checkpoint keeps such groups."""

import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollout import Completion, Sampling
from rollout.batching.calls import Call
from rollout.batching.groups import Progress, Sample
from rollout.model.check import Draw
from rollout.support import Support
from trainers.checkpoints.files import Writer
from trainers.compat.batches import Examples
from trainers.setup.staleness import Schedule

_FILE, _FORMAT = "open_groups_{}.pt", 1
_CURE = "To go on without them, from the start of the data, set `ignore_data_skip=True`."


@dataclass(eq=False)
class OpenGroup:
    number: int
    """How many groups this rank's data holds before it, over all epochs."""
    inputs: Examples
    call: Call
    stream: int
    deadline: int
    """The last batch that may train on it."""
    tokens_by_step: Counter[int] = field(default_factory=Counter)
    """How many of its tokens were drawn after each number of optimizer steps."""

    @property
    def has_ended(self) -> bool:
        return self.call.job.is_done

    def drawn(self) -> dict[int, Progress | Sample]:
        """By row, between two rollouts."""
        return {**self.call.job.paused, **self.call.job.samples}

    def count_new_tokens(self, step: int) -> int:
        new = sum(len(row.token_ids) for row in self.drawn().values()) - self.tokens_by_step.total()
        self.tokens_by_step += {step: new}  # type: ignore[arg-type]
        return new

    def on_policy_draws(
        self, earlier: dict[int, Progress | Sample], cache_salt: bytes, sampling: Sampling
    ) -> Iterator[Draw]:
        """What rows have added to `earlier` with no cache from older weights. Only that can be checked."""
        for row, now in self.drawn().items() if self.call.sampling == sampling else ():
            before, request = earlier.get(row), self.call.requests[row]
            start = len(before.token_ids) if before else 0
            if start < len(now.token_ids) and getattr(before, "cache_salt", cache_salt) == cache_salt:
                prompt, support = [*request.tokens, *now.token_ids[:start]], now.support and now.support[start:]
                new = Completion(prompt, now.token_ids[start:], now.logprobs[start:], "length", support)
                yield Draw(new, request, sampling)

    def state(self) -> dict[str, Any]:
        return self.later_state()()

    def later_state(self) -> Callable[[], dict[str, Any]]:
        """The present state, for a save that may never come. Its tokens are copied only then."""
        own = {"stream": self.stream, "deadline": self.deadline, "tokens_by_step": dict(self.tokens_by_step)}
        rows = self.drawn()

        def state() -> dict[str, Any]:
            return own | {"fingerprint": self._fingerprint(), "rows": {row: _plain(rows[row]) for row in rows}}

        return state

    def restore(self, state: dict[str, Any], cache_salt: bytes) -> bool:
        """Returns whether the saved tokens were drawn for this very call. If not, they are left out."""
        if state["fingerprint"] != self._fingerprint():
            return False
        self.tokens_by_step = Counter(state["tokens_by_step"])
        for row, (token_ids, logprobs, sets, finish_reason, drafts) in state["rows"].items():
            tokens, support = token_ids.tolist(), Support.from_tensors(*sets) if sets else None
            if finish_reason:
                self.call.job.finish(row, Sample(tokens, logprobs.tolist(), finish_reason, support, drafts))
            else:
                self.call.job.paused[row] = Progress(tokens, logprobs.tolist(), support, cache_salt, drafts)
        return True

    def _fingerprint(self) -> int:
        rows = [(*request[:2], request.images and request.images.digest, request[3]) for request in self.call.requests]
        return zlib.crc32(repr((rows, self.call.job.sampling)).encode())


def _plain(drawn: Progress | Sample) -> tuple[Any, ...]:
    return (
        torch.tensor(drawn.token_ids, dtype=torch.int32),
        torch.tensor(drawn.logprobs, dtype=torch.float32),
        drawn.support and drawn.support.to_tensors(),
        getattr(drawn, "finish_reason", None),
        drawn.accepted_drafts,
    )


class Saved(NamedTuple):
    groups_read: int
    """How many groups of the data had been started."""
    drawn_tokens: int
    """Those that no step has logged yet."""
    groups: dict[int, dict[str, Any]]
    """The state of each open one, by its number."""


def writer(args: Any, saved: Saved, groups: list[OpenGroup]) -> Writer:
    """It writes `groups` after those of `saved`."""
    name, states = _FILE.format(args.process_index), {group.number: group.later_state() for group in groups}

    def write(checkpoint: Path) -> None:
        whole = saved._replace(groups=saved.groups | {number: state() for number, state in states.items()})
        torch.save({"format": _FORMAT, "schedule": Schedule.of(args)._asdict(), **whole._asdict()}, checkpoint / name)

    return write


def load(checkpoint: str | Path, args: Any) -> Saved:
    if not any(Path(checkpoint).glob(_FILE.format("*"))):
        return Saved(0, 0, {})
    file = Path(checkpoint, _FILE.format(args.process_index))
    try:
        state = torch.load(file, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{file} should hold this rank's unfinished groups, and cannot be read. {_CURE}") from error
    if state["format"] != _FORMAT:
        raise ValueError(f"{file} has format {state['format']}, which needs a later release.")
    for name, value in Schedule.of(args)._asdict().items():
        if value != (saved := state["schedule"][name]):
            raise ValueError(
                f"{file} holds unfinished groups of a run whose `{name}` was {saved}, and now it is {value}. "
                f"Their prompts would be lost. Resume with the settings of that run. {_CURE}"
            )
    return Saved(state["groups_read"], state.get("drawn_tokens", 0), state["groups"])
