"""Steps for constrained rows. The host makes a step's masks while the device runs that step's forward pass."""

from collections.abc import Callable, Collection, Sequence

import torch

from rollout.constraints.masks import advance, fill_masks
from rollout.resident.scheduler import PagedRow


class Guide:
    def __init__(self, rows: int, words: int, device: torch.device) -> None:
        self.masks = torch.zeros(rows, words, dtype=torch.int32, device=device)
        on_gpu = device.type == "cuda"
        self._staged = torch.zeros(rows, words, dtype=torch.int32, pin_memory=on_gpu)
        self._drawn = torch.zeros(rows, dtype=torch.long, pin_memory=on_gpu)
        self._uploads = torch.cuda.Stream(device) if on_gpu else None

    def run(
        self,
        rows: Sequence[PagedRow],
        steps: int,
        stop_ids: Collection[int],
        forward: Callable[[], None],
        draw: Callable[[int], torch.Tensor],
    ) -> None:
        """`forward` and `draw` only queue work. `draw` takes the step's number and returns its tokens."""
        staged, count = self._staged.numpy(), len(rows)
        staged[[at for at, row in enumerate(rows) if row.matcher is None]] = -1
        live = [(row.matcher, at) for at, row in enumerate(rows) if row.matcher is not None]
        left = [row.max_length - len(row.tokens) for row in rows]
        forward()
        for step in range(steps):
            fill_masks(live, staged)
            self._upload(count)
            self._drawn[:count].copy_(draw(step)[:count], non_blocking=True)
            drawn = torch.cuda.current_stream().record_event() if self._uploads else None
            if step + 1 < steps:
                forward()
            if drawn:
                drawn.synchronize()
            tokens = self._drawn[:count].tolist()
            advance([(matcher, tokens[at]) for matcher, at in live])
            live = [pair for pair in live if left[pair[1]] > step + 1 and tokens[pair[1]] not in stop_ids]

    def _upload(self, count: int) -> None:
        """Beside the forward pass, not behind it. The last draw has ended, so nothing reads the old masks."""
        with torch.cuda.stream(self._uploads):
            self.masks[:count].copy_(self._staged[:count], non_blocking=True)
        if self._uploads:
            torch.cuda.current_stream().wait_stream(self._uploads)
