"""The package's errors. A caller's mistake is a plain `ValueError`."""

from typing import Any

INSTALL_VLLM = "Install this package's `cuda` extra or, without a GPU, run `make install` in its clone."


class RolloutError(RuntimeError):
    """The engine failed, or its output cannot be trusted for training."""


class ModelNotServed(RolloutError):
    """A decoder cannot start, load or match this model. Another may."""


class ResidentFails(ModelNotServed):
    """The resident decoder cannot start or match this model, though vLLM may. Its argument is the reason, a clause."""

    def __str__(self) -> str:
        return f"The resident decoder cannot serve this job: {self.args[0]}."


class WeightsChanged(RolloutError):
    """The policy's weights changed under a decoder that reads them. Its unfinished rows must start again."""


class PolicyFails(RolloutError):
    """Its argument is what the policy's own forward pass raised."""

    def __str__(self) -> str:
        return f"The policy's own forward pass fails, so no decoder can be checked against it: {self.args[0]!r}."


class LogprobsDiffer(RolloutError):
    """Its arguments are the mean gap and its limit."""

    def __str__(self) -> str:
        return (
            "The sampler's logprobs differ from the policy's by {:.3g} on average, and rounding explains at most "
            "{:.3g}. The decoder has other weights, or computes another model. Do not change weights or adapters in "
            "the middle of a rollout. If nothing did, it does not run this model as Transformers does: use "
            '`decoder="transformers"`.'
        ).format(*self.args)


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
