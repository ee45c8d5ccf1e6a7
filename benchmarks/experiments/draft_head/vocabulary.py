"""The part of the policy's vocabulary that a head drafts from, and the decoder's draw within it."""

import torch
from torch import Tensor

from rollout.draw import BLOCK, _gumbel

# A head is less sure than the policy, so its best guess trusts the scores a little more than the noise.
SHARPNESS = 1.25


class Vocabulary:
    def __init__(self, output: Tensor, words: Tensor) -> None:
        """`output` is the policy's output table. `words` are token ids in any order, and may repeat."""
        self.words = words.unique()
        self.weights = output.detach()[self.words]
        self.columns = torch.full((len(output),), -1)  # of each token, or -1
        self.columns[self.words] = torch.arange(len(self.words))
        self._blocks = -(-len(output) // BLOCK)

    def draw(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """Returns what `rollout.draw.draw` would at temperature 1, if no other token had any chance."""
        noise, blocks = _gumbel(seeds, positions, BLOCK + self._blocks), self.words // BLOCK
        masses = logits.new_zeros(len(logits), self._blocks).index_add_(1, blocks, logits.softmax(1))
        block = (masses.log() + noise[:, BLOCK:]).argmax(1, keepdim=True)
        scores = logits + noise[:, self.words % BLOCK]
        return self.words[scores.masked_fill_(blocks != block, -torch.inf).argmax(1)]
