"""Finds the earlier text that best predicts a row's next tokens, in plain PyTorch. The kernel is tested against it."""

import torch

CONTEXT = 8  # the most tokens that are compared
OWN_VOTES = 4  # a row repeats itself more often than it does a sibling
BUCKETS = 4096  # tokens that are equal modulo this share their votes


def best_match(text: torch.Tensor, bounds: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Returns, for each of `places`, another index within its `bounds` that holds the same token, or 0. A gap is -1.

    A row's bounds are the start of its group's text, the start of its own, and the end of the group's. Each such place
    votes for the token after it, with the cube of the number of tokens that match up to there.
    Among those that voted for the winner, the longest match is taken, and then the first, which has most text after it.
    """
    found, back = torch.zeros_like(places), torch.arange(CONTEXT, device=text.device)
    for row, (place, (start, own, end)) in enumerate(zip(places.tolist(), bounds.tolist(), strict=True)):
        context, within = text[place - back], text[start:end]
        others = start + ((within[:-1] == context[0]) & (within[1:] >= 0)).nonzero()[:, 0]
        if len(others) and context[0] >= 0:
            lengths = ((text[others[:, None] - back] == context) & (context >= 0)).cumprod(1).sum(1)
            buckets = text[others + 1] % BUCKETS
            weights = lengths**3 * torch.where((own <= others) & (others < place), OWN_VOTES, 1)
            votes = lengths.new_zeros(BUCKETS).index_add_(0, buckets, weights)[buckets]
            found[row] = others[(votes << 32 | lengths << 24 | (1 << 24) - others).argmax()]
    return found
