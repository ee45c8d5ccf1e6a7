"""The operations of the forward pass in plain PyTorch: the reference for `kernels`, and the loop's CPU back end.

A projection returns `[parts, rows, width]`. The parts are to be summed, which whatever reads them next does.
"""

import torch
import torch.nn.functional as F

from rollout import draw as reference
from rollout.resident.batch import DrawInputs, ForwardBatch
from rollout.resident.model import Layer
from rollout.resident.segments import Tiling
from rollout.support import pack, unpack


def tiling(heads: int, kv_heads: int, device: torch.device) -> Tiling:
    """Small numbers, so that small batches are already shared and cut."""
    return Tiling(shared_rows=3, prefill_tokens=8, shared_segments=4, own_segments=6, min_piece=6, min_shared=2)


def project(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(inputs, weight)[None]


def gate(inputs: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    gates, ups = F.linear(inputs, gate_up).float().chunk(2, -1)
    return (F.silu(gates) * ups).to(inputs.dtype)


def logits(hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(hidden.to(out.dtype), head.to(out.dtype).T, out=out)


def add_norm(update: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Add `update` to `residual` in place, and return its RMS norm."""
    residual += update.float().sum(0)
    return F.rms_norm(residual, weight.shape, weight.float(), eps).to(weight.dtype)


def rotate_and_store(
    qkv: torch.Tensor, layer: Layer, angles: torch.Tensor, batch: ForwardBatch, eps: float
) -> torch.Tensor:
    """Add the bias, norm and rotate the heads, write keys and values to their pages, and return the queries."""
    _, kv_heads, page_size, _ = layer.cache.shape
    heads = (qkv.float().sum(0) + (0 if layer.qkv_bias is None else layer.qkv_bias)).unflatten(1, (-1, angles.shape[1]))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    cos, sin = angles[batch.positions.clamp(min=0), None].float().chunk(2, -1)

    def rotate(vectors: torch.Tensor, norm: torch.Tensor | None) -> torch.Tensor:
        low, high = (vectors if norm is None else F.rms_norm(vectors, norm.shape, norm.float(), eps)).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    live = batch.positions >= 0
    positions = batch.positions[live]
    pages = batch.pages[batch.tables[live] + positions // page_size]
    entries = torch.cat([rotate(keys, layer.key_norm), values], -1)
    layer.cache[pages, :, positions % page_size] = entries[live].to(layer.cache.dtype)
    return rotate(queries, layer.query_norm).to(layer.cache.dtype)


def attend(queries: torch.Tensor, cache: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
    """Each query attends to the keys of all its segments, up to its own position."""
    page_size = cache.shape[2]
    places: list[list[torch.Tensor]] = [[] for _ in queries]
    positions = batch.positions.tolist()
    for first, count, table, start, end, _ in batch.segments.tolist():
        for query in range(first, first + count):
            keys = torch.arange(start, max(start, min(end, positions[query] + 1)), device=cache.device)
            places[query].append(torch.stack([batch.pages[table + keys // page_size], keys % page_size]))
    output = torch.zeros_like(queries)
    for query, found in enumerate(places):
        if positions[query] >= 0:
            pages, offsets = torch.cat(found, 1)
            keys, values = cache[pages, :, offsets].float().transpose(0, 1).chunk(2, -1)
            grouped = queries[query].float().unflatten(0, (len(keys), -1))
            weights = (grouped @ keys.mT * keys.shape[-1] ** -0.5).softmax(-1)
            output[query] = (weights @ values).flatten(0, 1)
    return output


def draw(logits: torch.Tensor, inputs: DrawInputs) -> reference.Draws:
    seen = None if inputs.seen is None else unpack(inputs.seen[inputs.slots], logits.shape[1])
    draws = reference.draw(logits, inputs.sampling, inputs.seeds, inputs.positions, seen, inputs.masks)
    if inputs.seen is not None and seen is not None:
        live = inputs.positions >= 0
        inputs.seen[inputs.slots[live]] = pack(seen.scatter(1, draws.tokens[:, None], True))[live]
    return draws
