"""The package's errors. A caller's mistake is a plain `ValueError`."""

from typing import Any


class RolloutError(RuntimeError):
    """The engine failed, or its output cannot be trusted for training."""


class NonFiniteLogprob(RolloutError):
    """A draw came from broken logits."""

    def __init__(self, row: int, position: int) -> None:
        super().__init__(row, position)

    def __str__(self) -> str:
        return (
            "The prompt in row {} got a NaN or infinite logprob at completion position {}. "
            "The policy's weights or activations are not finite: training has probably diverged."
        ).format(*self.args)


def check_matcher(row: int, matcher: Any) -> None:
    """A matcher that has run out of its budget only lets the completion end, which would pass for a valid one."""
    if matcher is not None and matcher.is_error():
        raise RolloutError(f"Row {row}'s constraint failed while sampling: {matcher.get_error()[:300]}")
