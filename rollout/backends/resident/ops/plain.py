"""The operations of the forward pass in plain PyTorch: the reference for `kernels`, and the loop's CPU back end.

A projection returns `[parts, rows, width]`. The operation that reads it next sums the parts.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from rollout import draw as reference
from rollout.backends.resident.batch import DrawInputs, ForwardBatch
from rollout.backends.resident.cache import TAPS
from rollout.backends.resident.layers import Attention, DeltaNet, Experts, ResidualNorm
from rollout.backends.resident.linear import Linear, Quantized, exact, inputs_for
from rollout.backends.resident.queries import advance as advance
from rollout.backends.resident.queries import write_drafts as write_drafts
from rollout.backends.resident.segments import Heads, Tiling
from rollout.backends.resident.speculation.match import best_match as best_match
from rollout.model import fp8
from rollout.model.fp8 import quantize as quantize
from rollout.model.merging import round_stochastically
from rollout.model.weights import dequantised
from rollout.support import pack, unpack


def tiling(shapes: Heads, device: torch.device) -> Tiling:
    """Returns a tiling so small that even tiny batches share prefixes and are cut into pieces."""
    return Tiling(shared_rows=3, prefill_tokens=8, shared_segments=4, own_segments=6, min_piece=6, min_shared=2)


def compile_ahead(rehearse: Callable[[], None], device: torch.device) -> None:
    """There is nothing to compile."""


def project(inputs: torch.Tensor | Quantized, linear: Linear) -> torch.Tensor:
    if isinstance(inputs := inputs_for(linear, inputs, quantize), Quantized):
        assert linear.fp8_scales is not None
        whole = torch.cat(linear.pieces).view(fp8.FP8)
        outputs = fp8.product(inputs.rounded, inputs.scales, whole, linear.fp8_scales, inputs.dtype)[None]
    else:
        weights = (dequantised(piece).to(inputs.dtype) for piece in linear.pieces)
        outputs = torch.cat([F.linear(inputs, weight) for weight in weights], 1)[None]
    if not linear.adapter:
        return outputs
    ranks = F.linear(exact(inputs), linear.adapter.down).chunk(len(linear.pieces), 1)
    added = torch.cat(list(map(F.linear, ranks, linear.adapter.up.split(linear.widths))), 1)
    return torch.cat([outputs, added[None]])


def gate(inputs: torch.Tensor | Quantized, gate_up: Linear, is_gelu: bool) -> torch.Tensor:
    gates, ups = project(inputs, gate_up).float().sum(0).chunk(2, -1)
    return ((F.gelu(gates, approximate="tanh") if is_gelu else F.silu(gates)) * ups).to(inputs.dtype)


def gate_and_quantize(inputs: torch.Tensor | Quantized, gate_up: Linear, is_gelu: bool) -> Quantized:
    return _quantized(gate(inputs, gate_up, is_gelu))


def through_experts(inputs: torch.Tensor, scores: torch.Tensor, layer: Experts) -> torch.Tensor:
    """Returns a part for each of a row's chosen experts, weighed by its share. `scores` is the router's projection."""
    scores = scores.float().sum(0) + (0 if layer.router_bias is None else layer.router_bias)
    shares, chosen = scores.softmax(1).topk(layer.active)
    shares = shares / shares.sum(1, keepdim=True) if layer.normalises else shares

    def apply(own: torch.Tensor, linear: Linear, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        weight = layer.stack(linear)[expert]
        if linear.fp8_scales is not None:
            weight = fp8.dequantize(weight, linear.fp8_scales[expert].flatten()).to(inputs.dtype)
        outputs = F.linear(own.to(inputs.dtype), weight).float()
        if linear.adapter:
            outputs += F.linear(F.linear(own.to(inputs.dtype), linear.adapter.down[expert]), linear.adapter.up[expert])
        return outputs if bias is None else outputs + bias[expert]

    parts = inputs.new_empty(layer.active, *inputs.shape)
    for expert in chosen.unique().tolist():
        rows, ranks = (chosen == expert).nonzero().T
        both = apply(inputs[rows], layer.gate_up, layer.gate_up_bias, expert)
        if layer.clamp:
            slope, limit = layer.clamp
            gates = both[:, ::2].clamp(max=limit)
            gated = gates * (slope * gates).sigmoid() * (both[:, 1::2].clamp(-limit, limit) + 1)
        else:
            gated = F.silu(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]
        results = apply(gated, layer.down, layer.down_bias, expert) * shares[rows, ranks, None]
        parts[ranks, rows] = results.to(parts.dtype)
    return parts


def merge(linear: Linear, out: torch.Tensor, seed: int) -> None:
    """Writes the pieces as one weight, with the adapter added and the sum rounded stochastically."""
    whole = torch.cat([dequantised(piece).to(out.dtype) for piece in linear.pieces]).float()
    if linear.adapter:
        downs, ups = linear.adapter.down.chunk(len(linear.pieces)), linear.adapter.up.split(linear.widths)
        whole += torch.cat([up.float() @ down.float() for up, down in zip(ups, downs, strict=True)])
    out.copy_(round_stochastically(whole, out.dtype, seed))


def logits(hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(hidden.to(out.dtype), head.to(out.dtype).T, out=out)


def squash(logits: torch.Tensor, scale: float, cap: float) -> None:
    scaled = logits.float() * scale
    logits.copy_(torch.tanh(scaled / cap) * cap if cap else scaled)


def add_norm(update: torch.Tensor, residual: torch.Tensor, norms: ResidualNorm) -> torch.Tensor:
    """Adds `update` to `residual` in place, and returns the normalised result."""
    residual += norms.scale * _norm(update.float().sum(0), norms.after, norms.offset, norms.eps)
    residual *= 1 if norms.keep is None else norms.keep
    return _norm(residual, norms.before, norms.offset, norms.eps).to(norms.dtype, copy=True)


def add_norm_and_quantize(update: torch.Tensor, residual: torch.Tensor, norms: ResidualNorm) -> Quantized:
    return _quantized(add_norm(update, residual, norms))


def _quantized(rows: torch.Tensor) -> Quantized:
    return Quantized(rows, *quantize(rows))


def _norm(vectors: torch.Tensor, weight: torch.Tensor | None, offset: float, eps: float) -> torch.Tensor:
    return vectors if weight is None else F.rms_norm(vectors, weight.shape, weight.float() + offset, eps)


def rotate_and_store(
    qkv: torch.Tensor, layer: Attention, angles: torch.Tensor | None, batch: ForwardBatch
) -> torch.Tensor:
    """Add the bias, norm and rotate the heads, write keys and values to their pages, and return the queries."""
    _, kv_heads, page_size, width = layer.cache.shape
    heads = (qkv.float().sum(0) + (0 if layer.bias is None else layer.bias)).unflatten(1, (-1, width // 2))

    def rotate(vectors: torch.Tensor, norm: torch.Tensor | None) -> torch.Tensor:
        vectors = _norm(vectors, norm, layer.norm_offset, layer.eps)
        if angles is None:
            return vectors
        turns = batch.positions + (0 if batch.shifts is None else batch.shifts)
        cos, sin = angles[turns.clamp(min=0), None].float().chunk(2, -1)
        low, high, rest = vectors.tensor_split([cos.size(-1), 2 * cos.size(-1)], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    if layer.stores:
        keys, values = heads[:, -2 * kv_heads :].chunk(2, 1)
        values = F.rms_norm(values, values.shape[-1:], eps=layer.eps) if layer.norms_values else values
        live = batch.positions >= 0
        positions = batch.positions[live]
        pages = batch.pages[batch.tables[live] + positions // page_size]
        entries = torch.cat([rotate(keys, layer.key_norm), values], -1)
        entries = fp8.saturated(entries) if layer.cache.dtype == fp8.FP8 else entries
        layer.cache[pages, :, positions % page_size] = entries[live].to(layer.cache.dtype)
    queries = rotate(heads[:, :: 1 + layer.is_gated][:, : layer.heads], layer.query_norm)
    return queries.to(layer.query_dtype or layer.cache.dtype)


def attend(
    queries: torch.Tensor, cache: torch.Tensor, batch: ForwardBatch, scale: float, window: int,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """Each query attends to the keys of all its segments, up to its own position, and to no more than `window`."""
    page_size = cache.shape[2]
    places: list[list[torch.Tensor]] = [[] for _ in queries]
    positions = batch.positions.tolist()
    for first, count, table, start, end, _ in batch.segments.tolist():
        for query in range(first, first + count):
            keys = torch.arange(start, max(start, min(end, positions[query] + 1)), device=cache.device)
            keys = keys[keys > positions[query] - window] if window else keys
            places[query].append(torch.stack([batch.pages[table + keys // page_size], keys % page_size]))
    output = torch.zeros_like(queries)
    for query, found in enumerate(places):
        if positions[query] >= 0:
            pages, offsets = torch.cat(found, 1)
            keys, values = cache[pages, :, offsets].float().transpose(0, 1).chunk(2, -1)
            grouped = queries[query].float().unflatten(0, (len(keys), -1))
            scores = grouped @ keys.mT * scale
            weights = scores.softmax(-1)
            if sinks is not None:
                weights *= (scores.logsumexp(-1) - sinks.view(len(keys), -1)).sigmoid()[..., None]
            output[query] = (weights @ values).flatten(0, 1)
    return output


def attend_and_quantize(*arguments: Any) -> Quantized:
    return _quantized(attend(*arguments).flatten(1))


def scan(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, log_decays: torch.Tensor, rates: torch.Tensor,
    matrices: torch.Tensor, bounds: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Runs the gated delta rule on rows laid end to end. Returns each token's result, and each row's last matrices."""
    queries, keys = (one.float().repeat_interleave(values.size(1) // keys.size(1), 1) for one in (queries, keys))
    queries, keys = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (queries, keys))
    results, matrices = torch.empty_like(values), matrices.clone()
    for matrix, (start, end) in zip(matrices, pairwise(bounds.tolist()), strict=True):
        for at in range(start, end):
            matrix *= log_decays[at, :, None, None].exp()
            correction = rates[at, :, None, None] * (values[at, :, None] - keys[at, :, None] @ matrix)
            matrix += keys[at, :, :, None] * correction
            results[at] = (queries[at, :, None] @ matrix)[:, 0] * keys.size(-1) ** -0.5
    return results, matrices


def delta_step(qkvz: torch.Tensor, rates: torch.Tensor, layer: DeltaNet, batch: ForwardBatch) -> torch.Tensor:
    """Runs one token of each row through a Gated DeltaNet. Unlike the kernel, it leaves no update pending."""
    assert batch.slots is not None
    (matrices, _, inputs), live, channels = layer.state, batch.positions >= 0, len(layer.convolution)
    slots, positions, qkvz = batch.slots[live], batch.positions[live], qkvz.float().sum(0)[live]
    inputs[slots, positions % TAPS] = qkvz[:, :channels].to(inputs.dtype)
    oldest_first = (positions[:, None] + 1 + torch.arange(TAPS, device=slots.device)) % TAPS
    convolved = (inputs[slots[:, None], oldest_first].float() * layer.convolution[:, 0].T).sum(1)
    queries, keys, values = layer.split(convolved)
    log_decays, rates = layer.decays_and_rates(rates.float().sum(0)[live])
    bounds = torch.arange(len(slots) + 1)
    results, matrices[slots] = scan(queries, keys, values, log_decays, rates, matrices[slots], bounds)
    output = layer.norm.new_zeros(len(live), matrices.size(1) * matrices.size(3))
    output[live] = layer.gated(results, qkvz[:, channels:])
    return output


def draw(logits: torch.Tensor, inputs: DrawInputs) -> reference.Draws:
    seen = None if inputs.seen is None else unpack(inputs.seen[inputs.slots], logits.shape[1])
    draws = reference.draw(logits, inputs.sampling, inputs.seeds, inputs.positions, seen, inputs.masks)
    if inputs.seen is not None and seen is not None:
        live = inputs.positions >= 0
        inputs.seen[inputs.slots[live]] = pack(seen.scatter(1, draws.tokens[:, None], True))[live]
    return draws
