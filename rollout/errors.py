"""The package's errors. A caller's mistake is a plain `ValueError`."""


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
