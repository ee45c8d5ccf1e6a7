"""How a matrix product is cut into the programs of a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from rollout.backends.resident.linear import Linear
from rollout.backends.resident.ops.kernels.launch import gpu
from rollout.backends.resident.ops.kernels.tuning import fastest


class Tile(NamedTuple):
    rows: int
    depth: int
    stages: int
    programs: int = 1  # that it takes to keep one multiprocessor busy
    columns: int = 64

    def tiles_in(self, rows: int, linear: Linear) -> int:
        return triton.cdiv(linear.columns, self.columns) * triton.cdiv(rows, self.rows)

    def shared_bytes(self, linear: Linear) -> int:
        """Roughly. A 4-bit weight counts as if it had 8."""
        size = linear.pieces[0].itemsize if linear.scales is None else 1
        return self.stages * (self.rows + self.columns) * self.depth * size


# For Hopper, by the number of rows. They are from sweeps over the benchmark's shapes on an H100 and an H200.
_PROJECT_TILES = Tile(16, 128, 6), Tile(32, 128, 6), Tile(64, 128, 6)
_GATE_TILES = Tile(16, 128, 3), Tile(32, 128, 3), Tile(64, 64, 4), Tile(128, 64, 3)
_FP8_PROJECT_TILES = Tile(16, 256, 6), Tile(32, 256, 6), Tile(64, 256, 5), Tile(128, 256, 4)
_FP8_LARGE_TILE = Tile(128, 128, 6, columns=128)
_FP8_GATE_TILES = Tile(16, 256, 3), Tile(32, 256, 3), Tile(64, 128, 4), Tile(128, 128, 3), _FP8_LARGE_TILE
_FOUR_BIT_TILES = Tile(16, 128, 4, 4), Tile(32, 128, 4, 3), Tile(64, 128, 3, 2)  # `expanded` sets their depth
_WIDE_TILE = Tile(256, 64, 5)  # slower than cuBLAS, but it takes all pieces in one launch
# Other GPUs time these depths, stages and programs against cuBLAS.
OTHER_TILES, OTHER_FOUR_BIT_TILES = ((128, 3, 1), (64, 4, 2), (64, 4, 4)), ((128, 3, 2), (128, 3, 4))
_OTHER_FP8_TILES = (256, 3, 1), (128, 4, 2), (128, 4, 4)


def most_rows(linear: Linear) -> int:
    """With more, cuBLAS is faster, even if a 4-bit weight must first be expanded for it.

    In FP8 it copies each piece's result. With an adapter's launches too, it is still slower at 448 rows.
    """
    return 512 if linear.fp8_scales is not None and linear.adapter else 256


def choose_tile(
    inputs: torch.Tensor, linear: Linear, is_gate: bool, run: Callable[[Tile | None], torch.Tensor]
) -> Tile | None:
    """Returns the tile to use, or None for cuBLAS. That takes a launch for each piece, and knows no 4 bits."""
    device, rows = gpu(inputs.device), len(inputs)
    if rows > most_rows(linear):
        return None
    is_four_bit, is_fp8 = linear.scales is not None, linear.fp8_scales is not None
    by_kind = (_FP8_PROJECT_TILES, _FP8_GATE_TILES) if is_fp8 else (_PROJECT_TILES, _GATE_TILES)
    own = _FOUR_BIT_TILES if is_four_bit else by_kind[is_gate]
    tile = next((tile for tile in own if rows <= tile.rows), own[-1])
    if not device.hopper and not device.interpreted:
        others = OTHER_FOUR_BIT_TILES if is_four_bit else _OTHER_FP8_TILES if is_fp8 else OTHER_TILES
        ways = [None, *(Tile(tile.rows, *other) for other in others)]
        size = triton.cdiv(rows, tile.rows), inputs.size(1), *linear.widths, linear.adapter and len(linear.adapter.down)
        return fastest(ways, run, (*size, is_four_bit, is_gate), inputs.device)
    sharing = triton.cdiv(tile.tiles_in(rows, linear), device.processors)  # the programs of one multiprocessor
    if is_fp8 and rows > tile.rows and not is_gate and sharing > 1:
        return _FP8_LARGE_TILE
    if is_four_bit or is_fp8:
        return tile
    if rows > tile.rows:
        joining = [] if linear.is_one_tensor else [tile, _WIDE_TILE] if rows > 128 else [tile]
        return next((way for way in joining if way.tiles_in(rows, linear) <= device.processors), None)
    # A gate's programs should all run at once. The fewer share a multiprocessor, the further ahead each can read.
    return tile._replace(stages={1: 6, 2: 4}.get(sharing, tile.stages)) if is_gate else tile
