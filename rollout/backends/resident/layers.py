"""The parts of a layer, each holding its weights. `ops` is `kernels` on a GPU, or `plain`, its reference."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.backends.resident.batch import ForwardBatch, Spans
from rollout.backends.resident.cache import State
from rollout.backends.resident.linear import Linear, exact


class ResidualNorm(NamedTuple):
    """The residual add and norms between two sublayers.

    It computes `residual = (residual + scale * after(update)) * keep`, and the next sublayer gets `before(residual)`.
    """

    before: Tensor | None
    eps: float
    dtype: torch.dtype
    offset: float = 0.0  # added to the norms' weights
    after: Tensor | None = None
    scale: float = 1.0
    keep: Tensor | None = None


@dataclass
class Attention:
    qkv: Linear  # only the queries, in a layer that reads another's cache
    output: Linear
    cache: Tensor
    heads: int
    scale: float
    angles: Tensor | None  # [positions, rotary dimensions]: cosines, then sines
    eps: float
    window: int = 0
    bias: Tensor | None = None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    norm_offset: float = 0.0
    norms_values: bool = False
    is_gated: bool = False  # each query head is followed by a gate for its result
    stores: bool = True
    query_dtype: torch.dtype | None = None  # by default the cache's
    sinks: Tensor | None = None  # each head's score for attending to nothing
    output_bias: Tensor | None = None

    def __call__(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv, queries = self.store(ops, hidden, batch)
        arguments = queries, self.cache, self._on_own_pages(batch), self.scale, self.window, self.sinks
        if self.is_gated:
            gates = qkv.unflatten(2, (-1, queries.size(2)))[:, :, 1 : 2 * self.heads : 2]
            attended = ops.attend(*arguments).mul_(gates.sum(0, dtype=torch.float32).sigmoid_()).flatten(1)
        elif self.output.fp8_scales is not None:
            attended = ops.attend_and_quantize(*arguments)
        else:
            attended = ops.attend(*arguments).flatten(1)
        update = ops.project(attended, self.output)
        if self.output_bias is not None:
            update[0].add_(self.output_bias)
        return update

    def store(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        qkv = self._project(ops, hidden)
        angles = self.angles if batch.angles is None else batch.angles
        return qkv, ops.rotate_and_store(qkv, self, angles, self._on_own_pages(batch))

    def _on_own_pages(self, batch: ForwardBatch) -> ForwardBatch:
        return batch._replace(pages=batch.window_pages) if self.window and batch.window_pages is not None else batch

    def _project(self, ops: Any, hidden: Tensor) -> Tensor:
        return ops.project(hidden, self.qkv)


@dataclass
class WholeNormAttention(Attention):
    """Attention as in OLMo, which normalises a token's queries over all heads together, and likewise its keys."""

    whole_norms: tuple[Tensor, ...] = ()

    def _project(self, ops: Any, hidden: Tensor) -> Tensor:
        qkv = ops.project(hidden, self.qkv).sum(0, keepdim=True, dtype=torch.float32)
        widths = [len(norm) for norm in self.whole_norms]
        for part, norm in zip(qkv[..., : sum(widths)].split(widths, 2), self.whole_norms, strict=True):
            part.copy_(F.rms_norm(part, norm.shape, eps=self.eps) * norm)
        return qkv


@dataclass
class DeltaNet:
    """A Gated DeltaNet: a short convolution, then for each head a matrix that decays and learns to map key to value."""

    qkvz: Linear  # z gates the result
    rates: Linear  # projects to each head's beta, and then to the input of its decay
    convolution: Tensor  # [channels, 1, TAPS]
    log_decay: Tensor
    decay_bias: Tensor
    norm: Tensor
    output: Linear
    state: State
    eps: float
    stores = True

    def __call__(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return ops.project(self.store(ops, hidden, batch), self.output)

    def store(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkvz, rates = ops.project(hidden, self.qkvz), ops.project(hidden, self.rates)
        if batch.spans is None:
            return ops.delta_step(qkvz, rates, self, batch)
        qkvz = qkvz[0] if len(qkvz) == 1 else qkvz.sum(0)
        return self._prefill(ops, qkvz.to(hidden.dtype), rates.sum(0, dtype=torch.float32), batch.spans)

    def split(self, convolved: Tensor) -> tuple[Tensor, ...]:
        """Applies SiLU, and returns the queries, keys and values, each `[tokens, heads, size]`."""
        _, heads, size, _ = self.state.matrix.shape
        key_heads = (convolved.size(1) // size - heads) // 2
        return F.silu(convolved, inplace=True).unflatten(1, (-1, size)).split([key_heads, key_heads, heads], 1)

    def decays_and_rates(self, rates: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log decay and beta of each head."""
        learning, decay = rates.chunk(2, 1)
        return -self.log_decay.float().exp() * F.softplus(decay + self.decay_bias), learning.sigmoid()

    def gated(self, results: Tensor, gates: Tensor) -> Tensor:
        normed = F.rms_norm(results.float(), self.norm.shape, self.norm.float(), self.eps)
        return normed.flatten(1).mul_(F.silu(gates.float())).to(self.norm.dtype)

    def _prefill(self, ops: Any, qkvz: Tensor, rates: Tensor, spans: Spans) -> Tensor:
        """Runs whole spans of tokens. The state has no pending updates before this or after it."""
        (matrix, _, inputs), channels = self.state, len(self.convolution)
        known = torch.cat([inputs[spans.slots].flatten(0, 1), qkvz[:, :channels]])
        inputs[spans.slots] = known[spans.last_inputs]
        convolved = qkvz.new_zeros(len(qkvz), channels, dtype=torch.float32)
        for sources, weight in zip(spans.taps, self.convolution[:, 0].T.contiguous(), strict=True):
            convolved.addcmul_(known.index_select(0, sources), weight)
        queries, keys, values = (part.to(qkvz.dtype).contiguous() for part in self.split(convolved))
        del known, convolved
        decays, learning = self.decays_and_rates(rates)
        results, matrix[spans.slots] = ops.scan(
            queries, keys, values, decays, learning, matrix[spans.slots], spans.bounds
        )
        return self.gated(results, qkvz[:, channels:])


@dataclass
class Mlp:
    gate_up: Linear
    down: Linear
    is_gelu: bool

    def __call__(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        gate = ops.gate if self.down.fp8_scales is None else ops.gate_and_quantize
        return ops.project(gate(hidden, self.gate_up, self.is_gelu), self.down)


@dataclass
class Experts:
    """An MLP of which a router picks a few for each token. Each `Linear` but the router's holds a stack of weights."""

    router: Linear
    gate_up: Linear
    down: Linear
    active: int
    normalises: bool = True  # the chosen experts' shares sum to 1
    router_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    clamp: tuple[float, float] | None = None
    """The slope and limit of gpt-oss's activation. Its stacks are transposed, and have each gate beside its value."""
    shared: tuple[Mlp, Linear] | None = None
    """An expert that all tokens pass through, and the projection that gates it."""

    def __call__(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        scores = ops.project(hidden, self.router)
        if batch.router_scores is not None:
            batch.router_scores.append(scores)
        update = ops.through_experts(exact(hidden), scores, self)
        if self.shared:
            mlp, gate = self.shared
            update[0].addcmul_(mlp(ops, hidden, batch).sum(0), ops.project(hidden, gate).sum(0).sigmoid_())
        return update

    def stack(self, linear: Linear) -> Tensor:
        """Returns `[experts, columns, depth]`."""
        return linear.pieces[0].mT if self.clamp else linear.pieces[0]


@dataclass
class LayerEmbedding:
    """Gemma 4 has an embedding of each token for each layer, which the layer gates and adds."""

    index: int
    gate: Linear
    output: Linear

    def __call__(self, ops: Any, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.layer_embeddings is not None
        gates = F.gelu(ops.project(hidden, self.gate).sum(0).to(hidden.dtype), approximate="tanh")
        return ops.project(gates.mul_(batch.layer_embeddings[:, self.index]), self.output)
