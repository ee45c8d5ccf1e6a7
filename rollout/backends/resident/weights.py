"""The decoder's view of the policy's weights. It reads them where they are, and keeps only what must be derived.

A weight is copied if it is in another type or on another device, is sharded, or has an adapter that the kernels cannot
apply. An adapter is then merged into the copy. Where the plan has room, so is one that the kernels could apply. Without
LoRA, `quantization="fp8"` makes a copy in FP8 of each projection and each stack of experts.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.backends.resident.linear import FOUR_BIT_BLOCK, Adapter, Linear, four_bit_scales, padded_rank, scales_width
from rollout.errors import RolloutError
from rollout.memory.block import Piece, cut, size_of
from rollout.model.experts import is_on_experts, loras_of
from rollout.model.fp8 import SOURCE, is_quantizable
from rollout.model.fp8_experts import are_quantizable, quantize_stack, scales_shape
from rollout.model.modules import JOINED_AS, PIECES, backbone_of
from rollout.model.policy import is_a
from rollout.model.weights import Weight, WeightStream, checksum, total_checksum

Found = Mapping[str, Weight]
_COUNTER: Piece = (1,), torch.int32  # each adapter has one


class Entry(NamedTuple):
    """One tensor or `Linear` of the forward pass. While its entries stay equal, a decoder's graphs stay valid."""

    name: str
    sources: tuple[str, ...]
    """The names of the policy's weights that it is made of."""
    is_linear: bool
    places: tuple[tuple[int, int], ...]
    """The `id` and address of each source, if they are read in place."""
    copy: Piece | None = None
    scales: Piece | None = None
    fp8_scales: Piece | None = None
    down: Piece | None = None
    up: Piece | None = None
    merged: Piece | None = None
    """What is read in place, as one 16-bit weight. A step then reads only this."""

    @property
    def derived(self) -> list[Piece]:
        pieces = self.copy, self.scales, self.fp8_scales, self.down, self.up, self.down and _COUNTER, self.merged
        return [piece for piece in pieces if piece]


class Layout:
    """Decides how each weight of a policy gets to the decoder."""

    def __init__(
        self, stream: WeightStream, dtype: torch.dtype, device: torch.device, copies_to_fp8: bool = False
    ) -> None:
        self._shapes, self._dtype, self._device, self._copies_to_fp8 = stream.shapes, dtype, device, copies_to_fp8
        self._groups = _groups(stream.meta_model, stream.shapes)
        self._meta_model = stream.meta_model

    def entries(self, found: Found, is_sharded: bool, merges: bool) -> list[Entry]:
        """With `merges`, a weight that has an adapter or is in 4 bits is also `merged`, but not FP8 or experts."""
        return [self._entry(name, sources, found, is_sharded, merges) for name, sources in self._groups.items()]

    def _entry(self, name: str, sources: tuple[str, ...], found: Found, is_sharded: bool, merges: bool) -> Entry:
        weights, shapes = [found[source] for source in sources], [self._shapes[source] for source in sources]
        shape = sum(one[0] for one in shapes), *shapes[0][1:]
        is_stack = ".experts." in name and len(shape) == 3
        is_linear = is_stack or (name.startswith("layers.") and name.endswith(".weight") and len(shape) == 2)
        formats = {self._format(weight, own) for weight, own in zip(weights, shapes, strict=True)}
        is_plain = formats == {"plain"} and not any(weight.adapters for weight in weights)
        if is_linear and not is_plain:
            is_read = len(formats) == 1 and None not in formats and all(map(_has_plain_lora, weights))
        else:
            is_read = is_plain and (is_linear or len(sources) == 1)
        fp8_scales: Piece = (shape[0],), torch.float32
        takes_fp8 = is_linear and all(map(is_quantizable, sources, shapes))
        if is_stack:
            experts = self._meta_model.get_submodule(sources[0].rpartition(".")[0])
            fp8_scales, takes_fp8 = (
                (scales_shape(shape, experts.is_transposed), torch.float32),
                are_quantizable(experts),
            )
        if self._copies_to_fp8 and takes_fp8:
            return Entry(name, sources, is_linear, (), copy=(shape, torch.uint8), fp8_scales=fp8_scales)
        if is_sharded or not is_read:
            dtype = torch.float32 if name.endswith("A_log") else self._dtype
            return Entry(name, sources, is_linear, (), copy=(shape, dtype))
        entry = Entry(name, sources, is_linear, tuple(place_of(weight.tensor) for weight in weights))
        if formats == {"fp8"}:
            entry, merges = entry._replace(fp8_scales=fp8_scales), False
        elif formats != {"plain"}:
            entry = entry._replace(scales=((shape[0], scales_width(shape[1])), torch.float16))
        if rank := padded_rank(max(sum(down.size(-2) for down, _, _ in _loras(weight)) for weight in weights)):
            down: tuple[int, ...] = len(sources) * rank, shape[1]
            up: tuple[int, ...] = shape[0], rank
            if is_stack:  # which may be transposed
                downs, ups, _ = next(_loras(weights[0]))
                down, up, merges = (len(downs), rank, downs.size(2)), (*ups.shape[:2], rank), False
            entry = entry._replace(down=(down, self._dtype), up=(up, self._dtype))
        return entry._replace(merged=(shape, self._dtype)) if merges and entry.derived else entry

    def _format(self, weight: Weight, shape: torch.Size) -> str | None:
        """Returns "plain", "fp8" or a 4-bit type, or None for a tensor that the kernels cannot read as it is."""
        tensor: Any = weight.tensor
        if tensor.device != self._device or not tensor.is_contiguous():
            return None
        if weight.fp8_scales is not None:
            return "fp8"
        if is_a(tensor, "Params4bit"):
            state = tensor.quant_state
            is_known = state and state.blocksize == FOUR_BIT_BLOCK and not getattr(state, "packing_format_for_cpu", 0)
            return state.quant_type if is_known and state.shape == shape and shape[1] % FOUR_BIT_BLOCK == 0 else None
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype == self._dtype
        return "plain" if is_plain and tensor.shape == shape else None


class Weights:
    def __init__(self, entries: Sequence[Entry], found: Found, memory: Tensor) -> None:
        """`memory` is `derived_bytes(entries)` flat bytes. It holds nothing until `refresh`."""
        self.entries, self.found = entries, found
        self.by_name: dict[str, Any] = {}
        """Each tensor or `Linear`, by its name within the language model."""
        self._copies: dict[str, Tensor] = {}
        self._linears: list[tuple[Linear, Entry]] = []
        rooms = iter(cut(memory, [piece for entry in entries for piece in entry.derived]))
        for entry in entries:
            if entry.copy:
                self._copies[entry.name] = next(rooms)
            # These are the parameters themselves. A view would keep their memory when the user moves the model.
            pieces = (self._copies[entry.name],) if entry.copy else tuple(found[one].tensor for one in entry.sources)
            scales = next(rooms) if entry.scales else None
            fp8_scales = next(rooms) if entry.fp8_scales else None
            adapter = Adapter(next(rooms), next(rooms)) if entry.down else None
            linear = Linear(pieces, adapter, scales, fp8_scales, next(rooms) if adapter else None)
            self.by_name[entry.name] = linear if entry.is_linear else pieces[0]
            if scales is not None or adapter:
                self._linears.append((linear, entry))
            if entry.merged:
                self.by_name[entry.name] = Linear((next(rooms),))
        self._read = [(found[name].tensor, place) for one in entries for name, place in zip(one.sources, one.places)]  # noqa: B905

    def has_moved(self) -> bool:
        """Whether a weight that is read in place is now at another address."""
        return any(tensor.data_ptr() != address for tensor, (_, address) in self._read)

    def pinned(self) -> list[Any]:
        """Returns the storages that the graphs read. While you hold them, moving the model cannot free them."""
        return [tensor.untyped_storage() for tensor, _ in self._read]

    @torch.no_grad()
    def refresh(self, stream: WeightStream, ops: Any) -> None:
        """Makes all that is derived anew, from `found`. Collective under sharding."""
        self._cast_adapters([(linear, entry.sources) for linear, entry in self._linears if linear.adapter])
        for linear, entry in self._linears:
            if linear.scales is not None:
                for piece, scales in zip(linear.pieces, linear.scales.split(linear.widths), strict=True):
                    scales.copy_(four_bit_scales(piece))
            if entry.merged:
                ops.merge(linear, self.by_name[entry.name].pieces[0], zlib.crc32(entry.name.encode()))
        self._copy_fp8_scales()
        self._copy(stream, ops)

    def _copy_fp8_scales(self) -> None:
        """Joins the scales of the FP8 weights that are read in place."""
        rooms, scales = list[Any](), list[Any]()
        for entry in filter(lambda entry: entry.fp8_scales and not entry.copy, self.entries):
            linear = self.by_name[entry.name]
            rooms += linear.fp8_scales.split(linear.widths)
            scales += [self.found[source].fp8_scales for source in entry.sources]
        if rooms:
            torch._foreach_copy_(rooms, scales)

    def _cast_adapters(self, linears: list[tuple[Any, tuple[str, ...]]]) -> None:
        """Several active adapters lie side by side, as one of a higher rank."""
        pairs = []
        for linear, sources in linears:
            downs, ups = linear.adapter.down.chunk(len(sources)), linear.adapter.up.split(linear.widths)
            for source, all_downs, all_ups in zip(sources, downs, ups, strict=True):
                start = 0
                for down, up, scaling in _loras(self.found[source]):
                    ranks, start = slice(start, start + down.size(-2)), start + down.size(-2)
                    pairs.append((all_downs[..., ranks, :], down, all_ups[..., ranks], up.float(), scaling))
        if pairs:
            down_rooms, downs, up_rooms, ups, scalings = map(list, zip(*pairs, strict=True))
            torch._foreach_zero_([tensor for linear, _ in linears for tensor in linear.adapter])
            torch._foreach_zero_([linear.counter for linear, _ in linears])
            torch._foreach_copy_(down_rooms, downs)
            torch._foreach_copy_(up_rooms, torch._foreach_mul(ups, scalings))

    def _copy(self, stream: WeightStream, ops: Any) -> None:
        """A checksum is the proof that each copy holds what the policy has given."""
        rooms: dict[str, list[tuple[Tensor, ...]]] = {}  # for each copy of a weight: its values, and any FP8 scales
        for entry in filter(lambda entry: entry.copy, self.entries):
            lengths = [stream.shapes[source][0] for source in entry.sources]
            wholes = [self._copies[entry.name], *([self.by_name[entry.name].fp8_scales] if entry.fp8_scales else [])]
            for source, *parts in zip(entry.sources, *(whole.split(lengths) for whole in wholes), strict=True):
                rooms.setdefault(source, []).append(tuple(parts))
        sent, filled = [], []
        for name, tensor in stream.whole([weight for name, weight in self.found.items() if name in rooms]):
            for own in rooms[name]:
                for room, cast in zip(own, _as_copied(tensor, own, ops), strict=True):
                    room.copy_(cast)
                    sent.append(checksum(cast))
                    filled.append(room)
        if sent and total_checksum(sent) != total_checksum(list(map(checksum, filled))):
            raise RolloutError("After the sync, the checksum of the decoder's weights is not that of the policy's.")


def _as_copied(tensor: Tensor, rooms: tuple[Tensor, ...], ops: Any) -> tuple[Tensor, ...]:
    """Returns a weight in the type of its room. Bytes stand for FP8, which has a second room for its scales."""
    if (room := rooms[0]).dtype != torch.uint8:
        return (tensor.to(room.dtype),)
    tensor = tensor.to(room.device, SOURCE)
    if room.ndim == 3:
        return quantize_stack(tensor, is_transposed=rooms[1].size(1) == 1, quantize=ops.quantize)
    rounded, scales = ops.quantize(tensor.contiguous())
    return rounded.view(torch.uint8), scales


def derived_bytes(entries: Sequence[Entry]) -> int:
    return size_of([piece for entry in entries for piece in entry.derived])


def place_of(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), tensor.data_ptr()


def _groups(meta_model: Any, shapes: Mapping[str, torch.Size]) -> dict[str, tuple[str, ...]]:
    """Returns, for each name in the forward pass, the policy's weights that it joins."""
    backbone = backbone_of(meta_model)
    prefix = next(f"{name}." for name, module in meta_model.named_modules() if module is backbone)
    groups: dict[str, tuple[str, ...]] = {"lm_head.weight": ("lm_head.weight",)} if "lm_head.weight" in shapes else {}
    for name in filter(lambda name: name.startswith(prefix), shapes):
        module, _, kind = name.rpartition(".")
        parent, _, own = module.rpartition(".")
        if joined := JOINED_AS.get(own):
            sources = [source for piece in PIECES[joined] if (source := f"{parent}.{piece}.{kind}") in shapes]
            if joined == "qkv_proj" and len(sources) == 2:  # some layers of Gemma 4 take their keys as values too
                sources.append(sources[1])
            groups[f"{parent}.{joined}.{kind}".removeprefix(prefix)] = tuple(sources)
        else:
            groups[name.removeprefix(prefix)] = (name,)
    return groups


def _has_plain_lora(weight: Weight) -> bool:
    """True also for a weight without an adapter. False for DoRA, and for LoRA on a bare parameter but experts."""
    return all(is_on_experts(one) if is_a(one, "ParamWrapper") else not one.lora_variant for one in weight.adapters)


def _loras(weight: Weight) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yields the two matrices and the scaling of each active adapter."""
    for layer in weight.adapters:
        yield from loras_of(layer, weight.active)
