"""The chart of steps: Volley's bar as a share of the other trainer's, so that short and long jobs both show."""

from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    peer: str
    peer_seconds: float
    seconds: float

    @property
    def gain(self) -> float:
        return self.peer_seconds / self.seconds


def draw(pairs: dict[str, Pair], path: Path) -> None:
    """`pairs` is by the label of each job."""
    from matplotlib.figure import Figure

    figure, places = Figure(figsize=(7.5, 0.7 * len(pairs) + 0.6), layout="constrained"), range(len(pairs))
    axis, shares = figure.subplots(), [1 / one.gain for one in pairs.values()]
    bars = axis.barh([at - 0.2 for at in places], [1] * len(pairs), 0.38, color="#c8c8c8")
    axis.bar_label(bars, [f"{one.peer}: {one.peer_seconds:.3g} s" for one in pairs.values()], label_type="center")
    bars = axis.barh([at + 0.2 for at in places], shares, 0.38, color="#d95f02")
    labels = [f"Volley: {one.seconds:.3g} s, {one.gain:.1f}x as fast" for one in pairs.values()]
    axis.bar_label(bars, labels, padding=3)
    axis.set_yticks(places, list(pairs))
    width = max(1.0, max(shares) + 0.7)  # with room for a label
    axis.set(xlabel="A whole training step", xticks=[], xlim=(0, width), ylim=(len(pairs) - 0.5, -0.5))
    axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
