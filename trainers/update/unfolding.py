"""Scoring episodes of several rows where the update is not packed. Each branch then runs as a plain row."""

from collections.abc import Callable
from typing import Any

import torch

from trainers.packed.branches import unfold
from trainers.packed.packing import Rows
from trainers.packed.scoring import Scores, padded_scores


def score_unfolded(
    inputs: dict[str, Any], width: int, score: Callable[[dict[str, Any], torch.Tensor, torch.Tensor], Scores]
) -> Scores:
    """`score` takes the plain rows' inputs, and two masks of the tokens to score: in those rows, and in the folded."""
    folded, device = Rows.of(inputs["input_ids"], inputs["attention_mask"], width), inputs["input_ids"].device
    prompts, completions, is_kept = unfold(folded.ids, folded.mask, width)
    plain = Rows.padding(prompts, completions)  # type: ignore[arg-type]
    ids, mask, kept = (torch.from_numpy(values).to(device) for values in (plain.ids, plain.mask, is_kept))
    if not plain.width:  # every row is masked, but other ranks wait for this one's pass
        ids, mask = (torch.nn.functional.pad(values, (0, 1)) for values in (ids, mask))
    is_scored = mask[:, -max(plain.width, 1) :]
    scores = score(inputs | {"input_ids": ids, "attention_mask": mask.long()}, is_scored, kept)
    by_token = torch.stack([scores.logprobs[is_scored], scores.entropies[is_scored]], 1)
    logprobs, entropies = padded_scores(by_token, kept.flatten().nonzero()[:, 0], kept)
    return Scores(logprobs, entropies, scores.aux_loss)
