"""Teaching the head from hidden states that the decoder has computed anyway. No gradient can reach the policy.

A lesson's steps have fixed shapes and never wait for the device, so each is one CUDA graph.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.backends.resident.graphs import Graphs
from rollout.backends.resident.speculation.head import plain
from rollout.backends.resident.speculation.head.network import DTYPE, Network, Parameters, count_weights
from rollout.backends.resident.speculation.head.pace import Pace
from rollout.backends.resident.speculation.head.vocabulary import (
    DRAFT_WORDS,
    Tables,
    count_tokens,
    fill,
    new_vocabulary,
)

# Chains of drafts in one step of the optimizer. A step is bound by launches, so a larger batch costs little.
_FIRST_BATCH, _LAST_BATCH = 512, 2048
_PASSES = 2  # how many chains start at each token, on average
_KEPT, _LESSON = 1 << 15, 4096  # tokens: the latest that are learned from, and the new ones that bring a lesson
_WORDS = 2048  # in a lesson's softmax
_DEPTH, _GOING_ON = 4, 0.55  # the share of a batch's chains that get each further draft
_MATRIX_RATE, _OTHER_RATE = 1.2e-2, 1.5e-2
_FIRST_STAGE, _FULL_RATE_STAGE, _LAST_STAGE = 64, 256, 16384  # steps. Between the last two, the rates fall.
_ENTROPY_WEIGHT, _OVERLAP_WEIGHT, _STATE_WEIGHT = 0.1, 1.8, 6.0


class Examples(NamedTuple):
    """Tokens that the policy has run on, with each row's side by side and in order."""

    tokens: Tensor
    matches: Tensor
    states: Tensor
    drawn: Tensor  # from that state
    later: Tensor  # how many of the same row's examples follow


def head_bytes(hidden: int, queries: int) -> int:
    """Returns an estimate of all that the head takes, beside a decoder that records so many hidden states."""
    weights = (4 * 4 + 2 * 2) * count_weights(hidden)  # with gradient, momentum and average, and two casts
    states = DTYPE.itemsize * hidden * (_KEPT + queries)
    vocabularies, activations = 12 * DRAFT_WORDS * hidden, 80 * _LAST_BATCH * (_WORDS + hidden)
    return weights + states + vocabularies + activations


class Learner:
    """It outlives a decoder, so each call is given the policy's tables as they are now."""

    def __init__(self, tables: Tables) -> None:
        (vocab_size, hidden), device = tables.output.shape, tables.output.device
        self._parameters, self._average = Parameters.new(hidden, device), Parameters.new(hidden, device)
        self.network: Network = self._average.network()
        """The average of the latest weights, which guesses better than the last ones do."""
        for parameter in self._parameters:
            parameter.requires_grad_()
        self._optimizers = (
            torch.optim.Muon(self._parameters.matrices, weight_decay=0, momentum=0.9),
            torch.optim.Adam(self._parameters.others, betas=(0.9, 0.99), fused=True),
        )
        self._vocabulary, self._graphs = new_vocabulary(tables, _WORDS), Graphs(device)
        self._generator = torch.Generator(device).manual_seed(0)
        with torch.device(device):
            tokens, drawn, later = torch.zeros(3, _KEPT, dtype=torch.int32)
            matches = torch.zeros(_KEPT, plain.STRETCHES, dtype=torch.int32)
            self._kept = Examples(tokens, matches, torch.zeros(_KEPT, hidden, dtype=DTYPE), drawn, later)
            self._counts = torch.zeros(vocab_size, dtype=torch.float32)
            self._chance = torch.zeros(_LAST_BATCH, 2, dtype=torch.float32)
            # A policy has a few channels that are far larger than the rest. The first examples set these.
            self.mean, self.deviation, self.token_scale = (torch.ones(size).float() for size in (hidden, hidden, 1))
        self._filled = torch.zeros_like(self.token_scale)
        self.tokens = self.steps = self._taught = 0
        self.pace = Pace(count_weights(hidden))
        self.draft_bytes = sum(part.nbytes for part in self.network) + DRAFT_WORDS * self.network.ones.nbytes

    def affords(self, tokens: int, burst_seconds: float) -> bool:
        """Returns whether to teach the tokens of a burst."""
        batch = _batch_of(_stage_of(self.steps))
        return self.pace.affords(tokens, _PASSES * tokens / batch, batch, burst_seconds)

    def shares(self, text: Tensor) -> Tensor:
        """Returns how common each token is: in all examples so far, and as much again in `text`."""
        return self._counts / max(self.tokens, 1) + count_tokens(text, len(self._counts)) / len(text)

    def scaled(self, states: Tensor) -> Tensor:
        return ((states - self.mean) / self.deviation).to(DTYPE)

    @torch.inference_mode(False)  # the caller may be in that mode
    @torch.no_grad()
    def add(self, examples: Examples, ops: Any, tables: Tables) -> None:
        """Keeps them in place of the oldest, and gives a lesson once enough are new."""
        examples = Examples(*(part[-_KEPT:] for part in examples))
        places = torch.arange(self.tokens, self.tokens + len(examples.tokens), device=self.mean.device) % _KEPT
        for kept, part in zip(self._kept, examples, strict=True):
            kept.index_copy_(0, places, part.to(kept.dtype))
        self._counts += count_tokens(examples.tokens, len(self._counts))
        self.tokens += len(places)
        if self.tokens - self._taught >= _LESSON:
            self._give_lesson(ops, tables)

    def _give_lesson(self, ops: Any, tables: Tables) -> None:
        filled = min(self.tokens, _KEPT)
        tokens, states = self._kept.tokens[:filled], self._kept.states[:_LESSON]
        if not self.steps:
            deviation, mean = torch.std_mean(states.float(), 0)
            self.mean.copy_(mean)
            self.deviation.copy_(deviation.clamp_(min=1e-2 * deviation.median()).clamp_(min=1e-6))
            self.token_scale.copy_(1 / tables.embeddings[tokens[:_LESSON]].float().std().clamp(min=1e-6))
        fill(self._vocabulary, tables, self.shares(tokens), self.mean, self.deviation)
        self._filled.fill_(filled)
        chains = _PASSES * (self.tokens - self._taught)
        while chains >= (batch := _batch_of(stage := _stage_of(self.steps + 1))):
            self.steps, chains = self.steps + 1, chains - batch
            self._chance[:batch].uniform_(generator=self._generator)
            self._graphs.run((stage, tables.embeddings.data_ptr()), partial(self._step, ops, tables, stage), 1)
        self._taught = self.tokens
        for used, average in zip(self.network, self._average.network(), strict=True):
            used.copy_(average)

    def _step(self, ops: Any, tables: Tables, stage: int) -> None:
        with torch.enable_grad():
            gradients = torch.autograd.grad(self._loss(ops, tables, _batch_of(stage)), self._parameters)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.nan_to_num(0, 0, 0).contiguous()
        is_captured = self.mean.is_cuda and torch.cuda.is_current_stream_capturing()
        self._optimizers[1].param_groups[0]["capturable"] = is_captured  # or Adam would raise, or warn
        for optimizer, rate in zip(self._optimizers, (_MATRIX_RATE, _OTHER_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = rate * min(1, (_FULL_RATE_STAGE / stage) ** 0.5)
            optimizer.step()
            optimizer.zero_grad()
        torch._foreach_lerp_(self._average, self._parameters, max(8 / stage, 1 / 256))

    def _loss(self, ops: Any, tables: Tables, batch: int) -> Tensor:
        """Drafts from random examples, with the tokens that really followed.

        A draft matters only if those before it were right, so a chain goes on about as often as it would be accepted.
        """
        network, kept, vocabulary = self._parameters.network(), self._kept, self._vocabulary
        places, luck = (self._chance[:batch, 0] * self._filled).long() % _KEPT, self._chance[:batch, 1] + 1e-9
        states, counts, losses = self.scaled(kept.states[places]), kept.later[places] > 0, []
        for depth in range(_DEPTH):
            places = (places + 1) % _KEPT
            tokens, matches, wanted, drawn, later = (part[places] for part in kept)
            clues = ops.clues(states.detach(), tables.embeddings, self.token_scale, tokens, matches)
            clues[:, : states.size(1)] = states  # the kernel has no gradient
            states, trust = network(clues, depth)
            logprobs = plain.scores_of(states @ vocabulary.weights.T, trust, matches, vocabulary).log_softmax(1)
            wanted, guessed = self.scaled(wanted), logprobs.exp()
            logits = wanted @ vocabulary.weights.T + vocabulary.bias
            target = (torch.tanh(logits / cap) * cap if (cap := tables.logit_cap) else logits).softmax(1)

            loss = _STATE_WEIGHT * (states - wanted).float().square().mean(1)
            loss -= _ENTROPY_WEIGHT * (target * logprobs).sum(1)
            loss -= _OVERLAP_WEIGHT * (torch.minimum(target, guessed).sum(1) + 1e-4).log()
            losses.append(loss.where(counts, 0).sum())

            is_drawn = vocabulary.words == drawn[:, None]
            accepted = (guessed.detach() * is_drawn).sum(1) / ((target * is_drawn).sum(1) + 1e-9)
            luck = luck / accepted.clamp_(1e-9, 1)
            counts = counts & (later > 0)
            chains = luck.where(counts, torch.inf).topk(int(_GOING_ON * len(luck)), largest=False).indices
            places, states, luck, counts = (part.index_select(0, chains) for part in (places, states, luck, counts))
        return torch.stack(losses).sum() / batch


def _stage_of(steps: int) -> int:
    """A graph holds the rates and the batch's size, so they change only when the number of steps has doubled."""
    return min(1 << max(steps, _FIRST_STAGE).bit_length() - 1, _LAST_STAGE)


def _batch_of(stage: int) -> int:
    return min(_FIRST_BATCH * max(1, 2 * stage // _FULL_RATE_STAGE), _LAST_BATCH)
