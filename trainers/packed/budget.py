"""The memory of a pass. This one estimate sizes the plan's activations, the passes, and what they recompute."""

import math
from typing import Any, Literal, NamedTuple

import torch

from rollout.model.policy import Policy
from trainers.compat.kernels import TREE_CHUNK
from trainers.packed.compiler import Compiler
from trainers.packed.head import CHUNK_LOGITS, EAGER_CHUNK_LOGITS
from trainers.packed.packing import PackedBatch

# The usual tokens of a pass, and the most: it grows to hold a whole group, or to last as long as launching it does.
_GPU_TOKENS, _CPU_TOKENS = (8192, 20480), (1024, 2048)
PASS_COST = 400  # of the loss and of adding up gradients, in tokens
_LAUNCH_SECONDS = 5e-3  # that a slow host takes to launch one layer's kernels, forward and backward
PassLayout = Literal[
    "padded", "packed", "split"
]  # TRL's own passes, ours, or ours where they may be under a micro-batch


class Lengths(NamedTuple):
    mean_prompt: int
    longest_prompt: int
    completion: int
    has_images: bool = False
    pixel_bytes: int = 0  # of a mean row's images, as the processor prepares them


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


class PassMemory:
    """A *level* says how much a pass recomputes: that many layers and, one past the last, the logits too."""

    def __init__(
        self, settings: PassSettings, policy: Policy, is_compiled: bool, padded_row: int, lengths: Lengths
    ) -> None:
        """`padded_row` is the length of a row in TRL's own passes, or 0 for packed ones."""
        spec, modules = policy.spec, list(policy.module.modules())
        hidden, attention, mlp = spec.hidden_size, spec.attention_width, spec.mlp_width
        size = 2 if settings.is_mixed else policy.dtype.itemsize
        self.layers, self._layer_input = len(spec.layers), hidden * policy.dtype.itemsize
        self._key, self._logits = 3 * size * attention, size * spec.vocab_size

        # What a layer keeps of a token: the inputs of its norms and matrix products, and the tensors of its MLP.
        # With dropout, each adapter also keeps a mask and an input of its own.
        has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in modules)
        inputs = 5 * hidden + attention + mlp
        if is_compiled:
            self.layer = 2 * self._layer_input + size * (2 * hidden + 3 * attention + 3 * mlp)
            self.layer += (inputs + size * 4 * hidden) * has_dropout
        else:
            self.layer = 8 * hidden + size * (4 * hidden + 4 * attention + 4 * mlp + padded_row)
            self.layer += (1 + size) * inputs * has_dropout
        self.layer += 3 * size * hidden * max(layer.experts for layer in spec.layers)
        self._scan = 0.0
        if scans := [layer for layer in spec.layers if layer.mixer == "linear"]:
            # Every mixer has a gate, and a Gated DeltaNet keeps its inputs before and after the convolution.
            keys = sum(layer.kv_heads * layer.head_size for layer in scans) // self.layers
            self.layer += size * (7 * attention // 2 + 6 * keys if is_compiled else 9 * attention + 8 * keys)
            # One scan's backward pass, in the kernels or else in PyTorch. Both round each row up to whole chunks.
            row = lengths.completion + lengths.mean_prompt / settings.group_size
            self._scan = scans[0].heads * (6_000 if is_compiled else 20_000) * (1 + TREE_CHUNK / row)
        self._vision = (
            size * _vision_activations(policy.config, settings.may_recompute) * (lengths.has_images and not padded_row)
        )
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

    def chunk(self, tokens: float) -> int:
        """The output layer's working memory."""
        return int(min(self._chunk[0], tokens * self._vocab) * self._chunk[1])

    def peak(self, load: Load, recomputed: int, keeps_logits: bool) -> int:
        """Without `chunk`."""
        kept = self.layers - recomputed
        token = (kept + self._working) * self.layer + recomputed * self._layer_input + keeps_logits * self._logits
        token += self._scan + self._vision
        casts = max(self._casts * (kept + 1) / self.layers, self._least_casts)
        return int(load.tokens * token + load.keys * self._key + casts + self._head)


def _vision_activations(config: Any, recomputes: bool) -> int:
    """How many numbers Qwen's image encoder keeps for one token, which is four patches."""
    vision = getattr(config, "vision_config", None)
    depth, width = getattr(vision, "depth", 0), getattr(vision, "hidden_size", 0)
    return 4 * width * (depth + 40 if recomputes else 20 * depth)


def launch_tokens(policy: Policy, device: torch.device) -> float:
    """How many tokens the device gets through while the host launches a pass. A smaller pass takes no less time."""
    weights = policy.spec.hidden_size * (2 * policy.spec.attention_width + 3 * policy.spec.mlp_width)
    launches, products = (1.7, 2) if hasattr(policy.module, "peft_config") else (1, 3)
    return launches * _LAUNCH_SECONDS * _flops(device) / (2 * products * weights)


def _flops(device: torch.device) -> float:
    """Roughly, in training. A CPU never waits for its host."""
    if device.type != "cuda":
        return 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count * (4e12 if properties.major in (9, 10) else 1.5e12)


class Budget:
    """The memory plan sets `size`, between `least` and `preferred_bytes`. All are bytes."""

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
        if layout == "padded" or settings.is_sharded:  # what sharding gathers is not estimated, so it recomputes all
            self._levels = self._levels[-1:]

        self.least_rows = 1 if layout == "split" else settings.micro_batch_rows
        low, high = _GPU_TOKENS if settings.device.type == "cuda" else _CPU_TOKENS
        group = 1.1 * (lengths.longest_prompt + self._group * lengths.completion)  # the lengths are estimates
        step = settings.batch_rows * row
        self._launch = launch_tokens(policy, settings.device)
        tokens = max(min(max(group, low, self._launch), high, step), self.least_rows * row)
        rows = max(self._group * max(1, tokens / group), self.least_rows)
        self._full = Load(tokens, tokens + rows * lengths.longest_prompt)
        self.size = self.least = self._peak(Load(*[self.least_rows * row] * 2), self._levels[-1])
        self.preferred_bytes = self._peak(self._full, 0) if 0 in self._levels else self.least
        tokens = settings.eval_rows * row
        self.scoring = tokens * self._memory[False].layer + self._memory[False].chunk(tokens)

    def level(self, load: Load) -> int:
        """The lowest at which a pass fits."""
        return next((level for level in self._levels if self._peak(load, level) <= self.size), self._levels[-1])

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
            again = (self._recomputed(level) + (level > self.layers)) / self.layers
            running, launching = tokens * (1 + self._forward_share * again), self._launch * (1 + 0.6 * again)
            return max(0, self.least_rows * self._row - room), passes * (max(running, launching) + PASS_COST)

        return largest(level := min(self._levels, key=cost)), level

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
        layers = self._recomputed(level)
        text = f"A pass holds about {int(load.tokens):,} tokens, and recomputes {layers} of {self.layers} layers."
        is_slowed = self.size < self.preferred_bytes and (layers > 0 or load.tokens < self._full.tokens / 2)
        return text + " More memory would make it faster." * is_slowed

    def _recomputed(self, level: int) -> int:
        return min(level, self.layers) * self._may_recompute

    def _peak(self, load: Load, level: int) -> int:
        memory = self._memory[self.compiler.is_on]
        return memory.peak(load, self._recomputed(level), level <= self.layers) + memory.chunk(self._full.tokens)
