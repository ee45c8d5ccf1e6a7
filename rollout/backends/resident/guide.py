"""Steps for constrained rows. The host makes a step's masks while the device runs that step's forward pass."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from rollout.backends.resident.scheduler import PagedRow
from rollout.constraints.masks import advance, fill_masks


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
        """Runs `steps` masked steps.

        `forward` and `draw` only queue work. `draw` takes the step's number and returns its tokens.
        """
        staged, masks, drawn = (tensor[: len(rows)] for tensor in (self._staged, self.masks, self._drawn))
        words, history = staged.numpy(), []
        words[[at for at, row in enumerate(rows) if row.matcher is None]] = -1
        left = [row.max_length - len(row.tokens) for row in rows]
        live: list[tuple[Any, int]] = [(row.matcher, at) for at, row in enumerate(rows) if row.matcher is not None]
        stream = torch.cuda.current_stream() if self._uploads else None
        if stream and self._uploads:
            self._uploads.wait_stream(stream)  # which may have yet to fill new masks with zeros
        forward()
        fill_masks(live, words)
        for step in range(1, steps + 1):
            # Upload on another stream, while the forward pass runs. The last draw has ended, so nothing reads the old
            # masks.
            with self._uploads or nullcontext():
                masks.copy_(staged, non_blocking=True)
            if stream and self._uploads:
                stream.wait_stream(self._uploads)
            drawn.copy_(draw(step - 1)[: len(rows)], non_blocking=True)
            arrival = stream.record_event() if stream else None
            if step < steps:
                forward()
            if arrival:
                arrival.synchronize()
            history.append(tokens := drawn.tolist())
            moves = [(matcher, tokens[at]) for matcher, at in live]
            going = [at for _, at in live if left[at] > step and tokens[at] not in stop_ids]
            for at in going:
                if shortcut := (row := rows[at]).shortcut:
                    row.room -= shortcut.token_bytes[tokens[at]]
                    if row.room < 0:
                        row.leave_shortcut([earlier[at] for earlier in history])
            live = [(rows[at].matcher, at) for at in going]
            advance(moves)  # straight before the masks, so that the threads are woken only once
            if step < steps:
                fill_masks(live, words)
