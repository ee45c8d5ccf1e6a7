"""The memory of a pass. This one estimate sizes the plan's activations, the passes, and what they recompute."""

import math
from statistics import fmean
from typing import Literal, NamedTuple

import torch

from rollout.model.families import family_of
from rollout.model.policy import Policy
from trainers.compat.kernels import TREE_CHUNK
from trainers.packed.chunks import MLP_CHUNKS
from trainers.packed.compiler import Compiler
from trainers.packed.encoder_size import count_patches, patch_activations
from trainers.packed.four_bit import expanded_bytes
from trainers.packed.head import CHUNK_LOGITS, EAGER_CHUNK_LOGITS
from trainers.packed.packing import PackedBatch

# The usual tokens of a pass, and the most: it grows to hold a whole group, or to last as long as launching it does.
_GPU_TOKENS, _CPU_TOKENS = (8192, 20480), (1024, 2048)
PASS_COST = 400  # of the loss and of adding up gradients, in tokens
# Measured on the slow hosts of H200s: the seconds to launch one layer's kernels, forward and backward, and how many
# times as long that takes with LoRA and for a Gated DeltaNet.
_LAUNCH_SECONDS, _LORA_LAUNCHES, _SCAN_LAUNCHES = 6e-3, 2.0, 2.6
_HOST_BYTES_A_SECOND = 15e9  # between the device and pinned memory
_CHUNK_COST = 0.7  # a guess at what it adds to a layer's time, in forward passes
_PACKED_PATCHES = 4  # of a token, if all were an image's. Only Qwen's images are packed.
_OFFLOADING_DEVICES = ("cuda",)
PassLayout = Literal[
    "padded", "packed", "split"
]  # TRL's own passes, ours, or ours where they may be under a micro-batch


class Lengths(NamedTuple):
    mean_prompt: int
    longest_prompt: int
    completion: int
    has_images: bool = False
    pixel_bytes: int = 0  # the mean over rows with images, as the processor prepares them
    pixel_values: int = 0  # how many numbers the encoder gets of them


class PassSettings(NamedTuple):
    device: torch.device
    is_mixed: bool  # whether the passes run under autocast
    group_size: int
    batch_rows: int
    micro_batch_rows: int = 1
    eval_rows: int = 0
    pad_multiple: int = 1
    may_recompute: bool = True
    is_sharded: bool = False
    recomputes_unasked: bool = False  # even in a layer whose own gradient checkpointing is off


class Load(NamedTuple):
    tokens: float
    keys: float = 0  # counting each completion's copy of its prompt

    @classmethod
    def of(cls, batch: PackedBatch) -> "Load":
        return cls(batch.ids.size(1), len(batch.segments.keys))


class Savings(NamedTuple):
    """What a pass does to take less memory. Each measure is taken only after those above it."""

    recomputed: int  # how many of the first layers run again in the backward pass
    recomputes_logits: bool
    offloaded: int  # how many of the first layers have their input wait on the host
    chunks_mlp: bool


class PassMemory:
    """The bytes that a pass of one model takes, either compiled or eager."""

    def __init__(
        self, settings: PassSettings, policy: Policy, is_compiled: bool, padded_row: int, lengths: Lengths
    ) -> None:
        """`padded_row` is the length of a row in TRL's own passes, or 0 for packed ones."""
        spec, modules = policy.spec, list(policy.module.modules())
        hidden, attention, mlp = spec.hidden_size, spec.attention_width, spec.mlp_width
        state_size = _state_dtype(policy).itemsize
        size = 2 if settings.is_mixed else state_size
        self.layers, self.layer_input = len(spec.layers), hidden * state_size
        self._key, self._logits = 3 * size * attention, size * spec.vocab_size

        # What a layer keeps of a token: the inputs of its norms and matrix products, and the tensors of its MLP.
        # With dropout, each adapter also keeps a mask and an input of its own.
        has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in modules)
        inputs = 5 * hidden + attention + mlp
        if is_compiled:
            self.layer = 2 * self.layer_input + size * (2 * hidden + 3 * attention + 3 * mlp)
            self.layer += (inputs + size * 4 * hidden) * has_dropout
            self.layer += 2 * size * hidden * bool(family_of(policy.config).mlp_norms[1])  # norms after the parts
            self._mlp = (3 * size + has_dropout) * mlp
        else:
            self.layer = 8 * hidden + size * (4 * hidden + 4 * attention + 4 * mlp + padded_row)
            self.layer += (1 + size) * inputs * has_dropout
            self._mlp = (4 * size + (1 + size) * has_dropout) * mlp
        self.layer += 3 * size * hidden * max(layer.experts for layer in spec.layers)
        self._scan = 0.0
        if scans := [layer for layer in spec.layers if layer.mixer == "linear"]:
            # Every mixer has a gate, and a Gated DeltaNet keeps its inputs before and after the convolution.
            keys = sum(layer.kv_heads * layer.head_size for layer in scans) // self.layers
            self.layer += size * (7 * attention // 2 + 6 * keys if is_compiled else 9 * attention + 8 * keys)
            # One scan's backward pass, in the kernels or else in PyTorch. Both round each row up to whole chunks.
            row = lengths.completion + lengths.mean_prompt / settings.group_size
            self._scan = scans[0].heads * (6_000 if is_compiled else 20_000) * (1 + TREE_CHUNK / row)
        self.kept_layer = self.layer  # until its turn in the backward pass
        if is_compiled:  # it makes the norms' outputs and the MLP's product again, but not the inputs of heads' norms
            heads = fmean((one.heads + one.kv_heads) * one.head_size * (one.mixer != "linear") for one in spec.layers)
            has_head_norms = any("q_norm" in module._modules for module in modules)
            self.kept_layer += size * (int(heads) * has_head_norms - 2 * hidden - mlp)
        patches = count_patches(policy.config, lengths.pixel_values) / padded_row if padded_row else _PACKED_PATCHES
        training, scoring = patch_activations(policy, settings.may_recompute) if lengths.has_images else (0, 0)
        self._vision = size * patches * training
        # Of a token, in a pass without a gradient. A packed one encodes a group's image once, which adds little.
        self.scoring = self.layer + int(size * patches * scoring) * bool(padded_row)
        self._working = 2 if is_compiled else 1.5  # layers' worth, for the one in its backward pass

        head = policy.base.get_output_embeddings().weight
        linear = [one.weight for one in modules if type(one) is torch.nn.Linear and one.weight is not head]
        cast = [weight for weight in linear if weight.element_size() > size]
        self._casts = size * sum(weight.numel() for weight in cast)
        # In TRL's passes autocast keeps its copies of trained weights, recomputed or not.
        self._least_casts = size * sum(weight.numel() for weight in cast if weight.requires_grad) * bool(padded_row)
        self._head = spec.vocab_size * hidden * ((4 + size) * head.requires_grad + size * (head.element_size() > size))
        self._chunk = (CHUNK_LOGITS, size) if is_compiled or padded_row else (EAGER_CHUNK_LOGITS, 5 * 4)
        self._vocab = spec.vocab_size
        self.expanded = expanded_bytes(modules, size)

    def chunk(self, tokens: float) -> int:
        """The output layer's working memory."""
        return int(min(self._chunk[0], tokens * self._vocab) * self._chunk[1])

    def peak(self, load: Load, savings: Savings) -> int:
        """Returns the peak without `chunk` and `expanded`."""
        kept = self.layers - savings.recomputed
        layer = self.layer - self._mlp * (1 - 1 / MLP_CHUNKS) if savings.chunks_mlp else self.layer
        # Two offloaded inputs take room all the same: the first layer's, and the one that is back for its turn.
        inputs = savings.recomputed - max(0, savings.offloaded - 2)
        token = kept * self.kept_layer + (self._working - 1) * layer + inputs * self.layer_input + self._vision
        # The logits are freed before the backward pass reaches a layer, which then has their room.
        token += max(layer + self._scan, 0 if savings.recomputes_logits else self._logits)
        casts = max(self._casts * (kept + 1) / self.layers, self._least_casts)
        return int(load.tokens * token + load.keys * self._key + casts + self._head)


def _state_dtype(policy: Policy) -> torch.dtype:
    """Returns the type of the states between layers, which is the norms'. Some scripts put only those into float32."""
    named = policy.base.named_parameters()
    norms = (
        one.dtype for name, one in named if name.endswith(("input_layernorm.weight", "attention_layernorm.weight"))
    )
    return next(norms, policy.dtype)


def launch_tokens(policy: Policy, device: torch.device) -> float:
    """How many tokens the device gets through while the host launches a pass. A smaller pass takes no less time."""
    launches, products = (_LORA_LAUNCHES, 2) if hasattr(policy.module, "peft_config") else (1, 3)
    launches += (_SCAN_LAUNCHES - 1) * fmean(layer.mixer == "linear" for layer in policy.spec.layers)
    return launches * _LAUNCH_SECONDS * _forward_rate(policy, device) / products


def _forward_rate(policy: Policy, device: torch.device) -> float:
    """The tokens a second of one layer's forward pass."""
    spec = policy.spec
    return _flops(device) / (2 * spec.hidden_size * (2 * spec.attention_width + 3 * spec.mlp_width))


def _flops(device: torch.device) -> float:
    """Roughly, in training. A CPU never waits for its host."""
    if device.type != "cuda":
        return 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count * (4e12 if properties.major in (9, 10) else 1.5e12)


class Budget:
    """The memory plan sets `size`, between `least` and `preferred_bytes`. All are bytes.

    A *level* numbers the `Savings` of a pass, from none to all. From `least_by_recomputing` on, the longest row fits
    without offloading or chunking.
    """

    def __init__(
        self, settings: PassSettings, policy: Policy, lengths: Lengths, layout: PassLayout, compiler: Compiler
    ) -> None:
        self.settings, self.compiler, self.lengths = settings, compiler, lengths
        self._group, self._may_recompute = settings.group_size, settings.may_recompute
        # A backward pass costs as much as two forward passes, or as one if only adapters train.
        self._forward_share = 1 / 2 if hasattr(policy.module, "peft_config") else 1 / 3

        multiple = settings.pad_multiple if layout == "padded" else 1
        self._row = row = sum(-(-part // multiple) * multiple for part in lengths[1:3])
        padded_row = row * (layout == "padded")
        self._memory = {one: PassMemory(settings, policy, one, padded_row, lengths) for one in (False, True)}
        self.layers = self._memory[False].layers
        self._levels = list(range(self.layers + 2)) if self._may_recompute else [0, self.layers + 1]
        is_fixed = layout == "padded" or settings.is_sharded
        if is_fixed:  # what sharding gathers is not estimated, so it recomputes all
            self._levels = self._levels[-1:]
        self._may_offload = settings.device.type in _OFFLOADING_DEVICES

        self.least_rows = 1 if layout == "split" else settings.micro_batch_rows
        low, high = _GPU_TOKENS if settings.device.type == "cuda" else _CPU_TOKENS
        group = 1.1 * (lengths.longest_prompt + self._group * lengths.completion)  # the lengths are estimates
        step = settings.batch_rows * row
        self._launch = launch_tokens(policy, settings.device)
        seconds_on_host = 2 * self._memory[False].layer_input / _HOST_BYTES_A_SECOND  # of a token, there and back
        self._offload_cost = seconds_on_host * _forward_rate(policy, settings.device)  # in forward passes
        tokens = max(min(max(group, low, round(self._launch / group) * group), high, step), self.least_rows * row)
        rows = max(self._group * max(1, tokens / group), self.least_rows)
        self._full = Load(tokens, tokens + rows * lengths.longest_prompt)
        self._smallest = Load(self.least_rows * row, self.least_rows * row)
        self.size = self.least_by_recomputing = self._peak(self._smallest, self._levels[-1])
        if self._may_recompute and not is_fixed:
            self._levels += self._long_row_levels(any(layer.experts for layer in policy.spec.layers))
        self.least = self._peak(self._smallest, self._levels[-1])
        self.preferred_bytes = self._peak(self._full, 0) if 0 in self._levels else self.least
        tokens = settings.eval_rows * row
        self.scoring = tokens * self._memory[False].scoring + self._memory[False].chunk(tokens)

    def savings(self, load: Load) -> Savings:
        """Returns the fewest with which a pass fits, or else all that there are."""
        fitting = (level for level in self._levels if self._peak(load, level) <= self.size)
        return self._savings(next(fitting, self._levels[-1]))

    def best_pass(self) -> tuple[Load, int]:
        """Smaller passes mean more prompts and launches, and larger ones recompute more. This one is fastest."""
        _, prompt, completion, *_ = self.lengths

        def largest(level: int) -> Load:
            empty = self._peak(Load(0), level)
            share = min(1, max(1, self.size - empty) / (self._peak(self._full, level) - empty))
            return Load(share * self._full.tokens, share * self._full.keys)

        def cost(level: int) -> tuple[float, float]:
            room, group = largest(level).tokens, prompt + self._group * completion
            if room >= group:
                passes, tokens = 1 / (room // group), room // group * group
            else:
                passes = math.ceil(self._group / max((room - prompt) // completion, 1))
                tokens = prompt + self._group * completion / passes
            savings = self._savings(level)
            again = (savings.recomputed + savings.recomputes_logits) / self.layers + _CHUNK_COST * savings.chunks_mlp
            running, launching = tokens * (1 + self._forward_share * again), self._launch * (1 + 0.6 * again)
            # Neither the device nor the host gets on meanwhile.
            copying = tokens * self._forward_share * self._offload_cost * savings.offloaded / self.layers
            return max(0, self.least_rows * self._row - room), passes * (max(running, launching) + copying + PASS_COST)

        if self.size >= self.least_by_recomputing:  # it offloads only to save a pass, and only if passes are short
            most = 2 * self.layers + 1 if self._smallest.tokens < self._launch else self.layers + 1
            level = min((level for level in self._levels if level <= most), key=cost)
        else:
            fitting = (level for level in self._levels if self._peak(self._smallest, level) <= self.size)
            level = min(fitting, key=lambda level: cost(level)[1], default=self._levels[-1])
        return largest(level), level

    def shares(self) -> Load:
        """How much of a pass one token takes, and one key."""
        load, level = self.best_pass()
        token, key = (self._peak(unit, level) - self._peak(Load(0), level) for unit in (Load(1), Load(0, 1)))
        room = load.tokens * token + load.keys * key
        return Load(token / room, key / room)

    def padded_tokens(self, bytes_per_token: int) -> int:
        """Returns how many tokens a padded pass can hold, if each takes so much more than in TRL's."""
        empty, level = self._peak(Load(0), self._levels[-1]), self._levels[-1]
        per_token = self._peak(Load(1), level) - empty + bytes_per_token
        return int(min((self.size - empty) / per_token, self._full.tokens))

    def describe(self) -> str:
        load, level = self.best_pass()
        layers, _, offloaded, chunks_mlp = self._savings(level)
        text = f"A pass holds about {int(load.tokens):,} tokens, and recomputes {layers} of {self.layers} layers."
        if offloaded:
            host_bytes = offloaded * max(load.tokens, self._smallest.tokens) * self._memory[False].layer_input
            text += f" The inputs of {offloaded} layers wait on the host, in {host_bytes / 2**30:.1f} GiB."
        if chunks_mlp:
            text += " Each MLP runs in chunks."
        is_slowed = self.size < self.preferred_bytes and (layers > 0 or load.tokens < self._full.tokens / 2)
        return text + " More memory would make it faster." * is_slowed

    def _long_row_levels(self, has_experts: bool) -> list[int]:
        """Returns the levels past recomputation: one for each layer that is offloaded, and one for chunks."""
        recomputing, chunking = self.layers + 1, 2 * self.layers + 2
        levels = list(range(recomputing + 1, chunking)) if self._may_offload else []
        helps = self._peak(self._smallest, chunking) < self._peak(self._smallest, max(levels, default=recomputing))
        return [*levels, chunking] if helps and not has_experts else levels

    def _savings(self, level: int) -> Savings:
        beyond = max(0, level - self.layers - 1)
        return Savings(
            recomputed=min(level, self.layers) if self._may_recompute else 0,
            recomputes_logits=level > self.layers,
            offloaded=min(beyond, self.layers) if self._may_offload else 0,
            chunks_mlp=beyond > self.layers,
        )

    def _peak(self, load: Load, level: int) -> int:
        savings, memory = self._savings(level), self._memory[self.compiler.is_on]
        layers = self._memory[False] if savings.chunks_mlp else memory  # around its chunks, a layer runs eagerly
        return layers.peak(load, savings) + max(memory.chunk(self._full.tokens), memory.expanded)
