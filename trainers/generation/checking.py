"""After a rollout: checking its draws against the policy, logging them, and passing on what the loss needs of them."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from accelerate.utils import gather_object

from rollout.model.check import Draw, ScoredDraw
from rollout.model.policy import Policy
from rollout.model.routes import differing_routes
from trainers import metrics
from trainers.compat.configs import is_grpo
from trainers.compat.overrides import keeps_rows
from trainers.compat.phases import Generated
from trainers.compat.state import metrics_of, mode
from trainers.generation.record import Rollout
from trainers.generation.sampling_masks import SamplingMasks, Span, find_spans, needs_masks
from trainers.generation.several_rows import fold_episodes
from trainers.setup.settings import autocast_dtype

_STEPS_BETWEEN_ROUTES = 10  # measuring them takes an eager forward pass
_OTHER_TOKENS = (
    "`rollout_func` returned tokens that the sampler did not draw after that row's prompt. They are trained on, but "
    "cannot be checked against the policy, and may be off-policy. `rollout/unchecked_rows` counts their rows."
)


def check_rollout(
    trainer: Any, rollout: Rollout, output: Any, masks: SamplingMasks, warn: Callable[[str], None]
) -> Any:
    """Collective. `output` is what TRL's generation has returned. Raises unless it can be trained on.

    Where it can, it leaves the comparison with the policy to the update.
    """
    args, log = trainer.args, metrics_of(trainer)
    if not is_grpo(args):
        _check(trainer, _log_and_choose(trainer, rollout, rollout.draws))
        return output

    generated, draws, unchecked = Generated(*output), rollout.draws, 0
    spans = None
    if trainer.rollout_func:  # it may sample more than it returns, and return what it has not sampled
        rows = rollout.rows_of(generated)
        spans = spans_of(trainer, rollout, rows)
        draws = [draw for row in spans for _, draw in row]
        own = map(_has_other_tokens, spans, rows.completion_ids, rows.tool_mask or repeat(None))
        folds = any(len(episode.prompts) > 1 for episode in rollout.episodes)
        ranks = gather_object([(sum(own), folds)])
        trainer._update.has_folded_rows |= any(folds for _, folds in ranks)
        log["rollout/unchecked_rows"].append(unchecked := sum(count for count, _ in ranks))
        if unchecked:
            warn(_OTHER_TOKENS)
        generated = generated._replace(completions=rollout.completions or generated.completions)
        if folds:
            is_recurrent = Policy(trainer.model).spec.state_bytes > 0
            generated, spans = fold_episodes(rollout.episodes, generated, spans, is_recurrent)
    elif rollout.turns and keeps_rows(trainer):  # what a tool or a reward has sampled for itself is not trained on
        turns = {id(turn) for row in rollout.turns for turn in row}
        draws = [draw for draw in draws if id(draw.completion) in turns]
    checkable = _log_and_choose(trainer, rollout, draws)

    has_ratio = trainer.vllm_generation.settings.uses_importance_ratio
    if has_masks := any(gather_object([needs_masks(draws, has_ratio)])):
        numbers = masks.add(mode(trainer), spans or spans_of(trainer, rollout, generated), generated.completion_ids)
        generated = generated._replace(sampling_mask=numbers)
    is_filtered = needs_masks(draws, True) and not has_masks
    is_scored_otherwise = is_filtered or trainer.vllm_generation.is_scored_otherwise(draws)

    logs_unit_ratio = args.vllm_importance_sampling_correction and not has_ratio and not unchecked
    check = partial(_check, weakref.proxy(trainer), logs_unit_ratio=logs_unit_ratio)
    may_wait = trainer.sampler.has_been_checked and not (is_scored_otherwise or rollout.finished or rollout.probes)
    may_wait &= len(draws) <= len(generated.completion_ids)  # the update would check no row of several turns
    if may_wait and trainer._update.can_check():
        trainer._update.pending_check.add(checkable, check)
    else:
        check(checkable)

    # Without vLLM, TRL has no sampler's logprobs, and its off-policy mask goes by the old policy's.
    uses_logprobs = has_ratio or args.use_vllm or trainer.rollout_func or trainer.token_loss_func
    if not has_ratio and (trainer.token_loss_func or args.off_policy_mask_threshold is not None):
        # These set them against the policy's, so they must be of the distribution that is scored.
        uses_logprobs = uses_logprobs and not any(gather_object([is_scored_otherwise]))
    return generated if uses_logprobs else generated._replace(logprobs=None)


def spans_of(trainer: Any, rollout: Rollout, generated: Generated) -> list[list[Span]]:
    """Returns the draws that each row holds. Only rows that others have put together are searched."""
    if not (rollout.turns and (keeps_rows(trainer) or trainer.agent_func)):
        return find_spans(rollout.draws, generated.prompt_ids, generated.completion_ids)
    draws = {id(draw.completion): draw for draw in rollout.draws}
    rows = zip(rollout.turns, generated.prompt_ids, strict=True)
    return [[(len(turn.prompt_token_ids) - len(ids), draws[id(turn)]) for turn in turns] for turns, ids in rows]


def _log_and_choose(trainer: Any, rollout: Rollout, draws: list[Draw]) -> list[Draw]:
    """Logs the rollout, and returns the draws that the policy can be checked against."""
    draws = rollout.finished.checkable if rollout.finished else draws
    trainer.vllm_generation.check_settings(draws)
    replayable = [draw for draw in draws if not draw.sampling.extra]
    metrics.log_rollout(metrics_of(trainer), [stats for _, stats in rollout.calls])
    _log_routes(trainer, replayable)
    return replayable + rollout.probes


def _check(trainer: Any, draws: list[Draw], scored: Sequence[ScoredDraw] = (), logs_unit_ratio: bool = False) -> None:
    gaps, log = trainer.sampler.check_against_policy(draws, autocast_dtype(trainer.args), scored), metrics_of(trainer)
    if len(gaps):
        log["rollout/logprob_gap"].append(gaps.mean().item())
    if logs_unit_ratio:
        metrics.log_unit_ratio(log, gaps)


def _log_routes(trainer: Any, draws: list[Draw]) -> None:
    """Each rank measures one row of its own. A sharded policy would need all ranks to have one."""
    policy, draw = Policy(trainer.model), next((draw for draw in draws if draw.routes), None)
    if draw and not policy.is_sharded and trainer.state.global_step % _STEPS_BETWEEN_ROUTES == 0:
        one, routes = draw.completion, torch.tensor(draw.routes)
        differs = differing_routes(policy, one.prompt_token_ids, one.token_ids, routes)
        metrics_of(trainer)["rollout/routes_differ"].append(differs.float().mean().item())


def _has_other_tokens(spans: list[Span], completion: list[int], mask: list[int] | None) -> bool:
    """Whether the loss counts a token of the row that is in none of its draws."""
    drawn = {at for start, draw in spans for at in range(start, start + len(draw.completion.token_ids))}
    return any(at not in drawn and (mask is None or mask[at]) for at in range(len(completion)))
