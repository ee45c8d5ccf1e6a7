"""Chooses which rows share a forward pass, and skips rows with no gradient."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.ranks.link import Link
from trainers.compat.batches import MicroBatch, join, loss_mask, padded, select
from trainers.compat.loss import NORMALISED_BY_WHOLE_BATCH, Loss
from trainers.generation.sampling_masks import SamplingMasks
from trainers.packed.budget import Budget
from trainers.packed.cutting import cut, largest_first, row_costs
from trainers.packed.images import ImageReader, Pixels
from trainers.packed.packing import PackedBatch, Rows, pack
from trainers.update.exchange import exchange


class Pass(NamedTuple):
    rows: MicroBatch
    packed: PackedBatch | None
    share: Any = 1  # what TRL divides these rows' loss by, over what it would have divided by
    sizes: list[int] | None = None  # how many rows each rank has, where they may differ


def has_gradient(batch: MicroBatch) -> torch.Tensor:
    """For each row, whether the policy's loss depends on it."""
    advantages = batch["advantages"]
    return (advantages != 0).view(len(advantages), -1).any(1) & batch["completion_mask"].bool().any(1)


class Planner:
    """Its methods are collective: TRL's loss gathers over ranks, so all of them make as many passes."""

    def __init__(
        self, accelerator: Any, budget: Budget, packs: bool, is_on: bool, has_aux_loss: bool,
        images: ImageReader | None, link: Link | None = None,
    ) -> None:  # fmt: skip
        """`images` is given if the model's can be packed. With a `link`, rows move between ranks."""
        self._link, self._images = link, images
        self._has_aux_loss, self._leaves_images = has_aux_loss, False
        self._accelerator, self.budget, self.packs, self._is_on = accelerator, budget, packs, is_on
        self._planned: list[tuple[MicroBatch, list[Pass]]] = []
        self._counts: Counter[str] = Counter()

    def skips_rows(self, loss: Loss) -> bool:
        return self._is_on and loss.is_separable and not loss.needs_flat_rows

    def plan_rollout(
        self, batches: list[MicroBatch], loss: Loss, accumulation_steps: int, masks: SamplingMasks
    ) -> None:
        """TRL has scattered the groups over these micro-batches. Bring them together, within each optimizer step."""
        self._planned = []
        # Rollouts, optimizer steps and epochs all begin at multiples of this, so such a run is never in two steps.
        length = math.gcd(len(batches), accumulation_steps)
        has_images, can_pack = self._agree_on_images(batches)
        self._leaves_images = has_images and not can_pack
        may_move = self.packs and loss.may_move_rows and not self._leaves_images
        for at in range(0, len(batches), length) if may_move else ():
            run = batches[at : at + length]
            passes = None if has_images else self._plan_over_ranks(run, loss, masks)
            passes = passes or self._plan(run, loss, least=1)
            # The last micro-batch, which reduces the gradients, always gets one. It gets all where it may: the trainer
            # waits for the GPU after each micro-batch, while inside one a pass is launched before the last has ended.
            ends = [0 if loss.may_split else len(passes) * done // length for done in range(length)] + [len(passes)]
            self._planned += [(batch, passes[ends[done] : ends[done + 1]]) for done, batch in enumerate(run)]

    def passes(self, batch: MicroBatch, loss: Loss, needs_one: bool) -> list[Pass]:
        """What to run for one of TRL's micro-batches. It may be nothing, unless the caller `needs_one`."""
        passes = next((passes for planned, passes in self._planned if planned is batch), None)
        if passes is None:
            can_skip = loss.is_separable and self._is_on and not self._leaves_images
            can_skip &= "images" not in batch or self._has_packable_images(batch)  # a subclass may have made it
            passes = self._plan([batch], loss, needs_one) if can_skip else [self._whole(batch)]
        if needs_one and not passes:  # a step was cut short, so later ones end elsewhere than planned
            passes = [Pass(select(batch, [0]), None, share=0)]
        self._counts.update(rows=len(batch["prompt_mask"]), tokens=batch["prompt_mask"].sum())
        for rows, packed, *_ in passes:
            run = rows["prompt_mask"].sum() - (packed.shared_tokens if packed else 0)
            self._counts.update(rows_run=len(rows["prompt_mask"]), tokens_run=run)
            self._counts.update(load=run + rows["completion_mask"].sum())
        return passes

    def take_savings(self) -> dict[str, float]:
        """Of all ranks together."""
        own = [int(self._counts.pop(name, 0)) for name in ("tokens", "tokens_run", "rows", "rows_run", "load")]
        ranks = self._accelerator.gather(torch.tensor([own], device=self._accelerator.device))
        tokens, tokens_run, rows, rows_run, load = ranks.sum(0).tolist()
        savings = {"step/prompt_tokens_saved": 1 - tokens_run / tokens, "step/rows_skipped": 1 - rows_run / rows}
        return savings | ({"step/busiest_rank": int(ranks[:, -1].max()) * len(ranks) / load} if len(ranks) > 1 else {})

    def packable_images(
        self, images: list[Any], ids: torch.Tensor, mask: torch.Tensor, width: int
    ) -> list[Pixels | None] | None:
        """Each row's pixels, or None if these rows cannot be packed with their images."""
        reader = self._images
        if self.packs and reader and reader.can_read(images, ids, width) and Rows.of(ids, mask, width).can_pack:
            return reader.read(images, ids)
        return None

    def forget_images(self) -> None:
        if self._images:
            self._images.clear()

    def split(self, rows: Rows, least_rows: int = 1, is_collective: bool = True) -> list[slice]:
        """Into passes that fit on every rank. Each ends with a whole group where it can."""
        costs = row_costs(rows, self.budget.shares())[None].to(self._accelerator.device)
        return cut((self._accelerator.gather(costs) if is_collective else costs).cpu(), least_rows)

    def _whole(self, batch: MicroBatch) -> Pass:
        """Returns a micro-batch as one pass. With images it stays padded, as TRL's own call then makes their pixels."""
        if not self.packs or "images" in batch:
            return Pass(batch, None)
        return Pass(batch, pack(Rows.of(*padded(batch)), batch["prompt_ids"].device, self._has_aux_loss))

    def _has_packable_images(self, batch: MicroBatch) -> bool:
        return self.packable_images(batch["images"], *padded(batch)) is not None

    def _agree_on_images(self, batches: list[MicroBatch]) -> tuple[bool, bool]:
        """Whether any rank has some, and whether all have some that can be packed."""
        own = [has_some := "images" in batches[0], has_some and all(map(self._has_packable_images, batches))]
        ranks = self._accelerator.gather(torch.tensor([own], device=self._accelerator.device, dtype=torch.int32))
        return bool(ranks[:, 0].any()), bool(ranks[:, 1].all())

    def _active(self, batch: MicroBatch, loss: Loss) -> torch.Tensor:
        # RLOO's loss has a term for each row, even a masked one. It has no gradient, but it is logged.
        active = has_gradient(batch) if loss.kind else batch["advantages"] != 0
        return active if self.skips_rows(loss) else torch.ones_like(active)

    def _plan_over_ranks(self, run: list[MicroBatch], loss: Loss, masks: SamplingMasks) -> list[Pass] | None:
        """Every rank runs about as many tokens in each pass. None if rows cannot move."""
        if not self._link:
            return None
        batch, limits = join(run), (1, None if loss.may_split else len(run))
        active = self._active(batch, loss).tolist()
        if not (assignment := exchange(self._link, batch, active, masks, self.budget.shares(), *limits)):
            return None
        rows, passes = Rows.of(*padded(assignment.batch)), []
        # A rank with no rows in a pass runs its shortest, at no weight, as the others wait for it.
        lengths = rows.mask.sum(1) + rows.mask.shape[1] * (rows.completion_lengths == 0)
        for places, sizes in zip(assignment.parts, assignment.sizes, strict=True):
            part = places or [int(lengths.argmin())]
            own = select(assignment.batch, part)
            share = _share(loss, len(part), len(active) // len(run)) if places else 0
            packed = pack(rows.select(part), batch["prompt_ids"].device)
            passes.append(Pass(own, packed, share, [size or 1 for size in sizes]))
        return passes

    def _plan(self, run: list[MicroBatch], loss: Loss, least: int) -> list[Pass]:
        """Every rank runs as many rows as the busiest, for which it would wait in any case, and at `least` so many."""
        batch, micro_batches, images = join(run), len(run), None
        if "images" in run[0]:
            images = self.packable_images([row for one in run for row in one["images"]], *padded(batch))
        rows, device = Rows.of(*padded(batch), images), batch["prompt_ids"].device
        total, active = len(rows.ids), self._active(batch, loss)
        count, idle = max(least, int(self._accelerator.gather(active.sum()).max())), (~active).tolist()
        prompts = rows.prompt_keys() if self.packs else [(0, b"")] * total
        order = np.array(sorted(range(total), key=lambda row: (idle[row], prompts[row]))[:count], dtype=int)
        if self.packs and count:
            spans = self.split(rows.select(order), 1 if loss.may_split else total // micro_batches)
            parts = [order[span] for span in spans]
            if self._accelerator.num_processes == 1:  # ranks must keep one order
                parts = largest_first(parts, rows)
        else:
            parts = np.array_split(order, micro_batches) if count else []
        passes = []
        for part in parts:
            own = select(batch, part)
            share: Any = _share(loss, len(part), total // micro_batches)
            if loss.kind == "bnpo":
                share = _loss_tokens(own) / _loss_tokens(batch)
            packed = pack(rows.select(part), device) if self.packs else None
            if packed and images and not packed.images:  # other ranks wait for the image encoder's gradient
                packed.images.extend((slice(0, 0), one) for one in list(filter(None, images))[:1])
            passes.append(Pass(own, packed, share))
        return passes


def _share(loss: Loss, rows: int, micro_batch_rows: int) -> float:
    return 1 if loss.kind in NORMALISED_BY_WHOLE_BATCH else rows / micro_batch_rows


def _loss_tokens(batch: MicroBatch) -> torch.Tensor:
    return loss_mask(batch).sum().clamp(min=1)
