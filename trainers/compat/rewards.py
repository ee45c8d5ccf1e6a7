"""What TRL gives its reward functions, and what it makes of their results."""

from collections.abc import Callable
from typing import Any

import torch
from trl.chat_template_utils import parse_response
from trl.data_utils import is_conversational


def group_size(trainer: Any) -> int:
    return trainer.num_generations if trainer.model.training else trainer.num_generations_eval


def as_completion(trainer: Any, prompts: list[Any], sampled: Any) -> Any:
    """A row without tools, as reward functions get it: text, or a chat's one message."""
    tokenizer = trainer._tokenizer
    if not is_conversational({"prompt": prompts[0]}):
        return sampled.text
    if getattr(tokenizer, "response_template", None) is None and getattr(tokenizer, "response_schema", None) is None:
        return [{"role": "assistant", "content": sampled.text}]
    return [parse_response(tokenizer, sampled.token_ids, prefix=sampled.prompt_token_ids, tools=trainer.tools)]


def reward_arguments(
    trainer: Any, inputs: list[Any], prompts: list[Any], rows: range, completions: list[Any], ids: list[list[int]]
) -> dict[str, Any]:
    """What TRL would give a reward function, if the batch were these rows alone. `log_extra` is left to the caller."""
    own = slice(rows.start, rows.stop)
    columns = inputs[0].keys() - {"prompt", "completion", "completion_ids"}
    arguments = {name: [row[name] for row in inputs[own]] for name in columns}
    arguments |= {"environments": trainer.environments[own]} if trainer.environments is not None else {}
    given = {"prompts": prompts[own], "completions": completions, "completion_ids": ids}
    return arguments | given | {"trainer_state": trainer.state, "log_metric": trainer._log_metric}


def flat_groups(trainer: Any, rewards: torch.Tensor) -> torch.Tensor:
    """Which groups of adjacent rows have equal rewards, from `[rows, reward functions]`. NaN is no reward."""
    rewards = rewards * trainer.reward_weights.to(rewards.device)
    if getattr(trainer, "multi_objective_aggregation", None) != "normalize_then_sum":
        rewards = rewards.nansum(1, keepdim=True).masked_fill(rewards.isnan().all(1, keepdim=True), torch.nan)
    grouped = rewards.unflatten(0, (-1, trainer.num_generations))
    return (grouped.nan_to_num(-torch.inf).amax(1) <= grouped.nan_to_num(torch.inf).amin(1)).all(1)


def flat_rows(trainer: Any, count: int) -> torch.Tensor:
    """Which of this rank's rows of the last batch are in flat groups. TRL's log has the rewards that it used."""
    total, start = count * trainer.accelerator.num_processes, count * trainer.accelerator.process_index
    columns = [list(trainer._logs["rewards"][name])[-total:] for name in trainer.reward_func_names]
    if len(set(trainer.reward_func_names)) != len(columns) or not columns or len(columns[0]) != total:
        return torch.zeros(count, dtype=torch.bool)
    flat = flat_groups(trainer, torch.tensor(columns).T)
    return flat.repeat_interleave(trainer.num_generations)[start : start + count]


def log_extra(trainer: Any) -> Callable[[str, list[Any]], None]:
    """Returns the function that reward functions get under that name."""
    return trainer._log_completion_extra


def has_ended(trainer: Any, token_ids: list[int]) -> bool:
    """False for a completion that TRL counts as truncated."""
    return token_ids[-1] in [*trainer.eos_token_ids, trainer._tokenizer.pad_token_id]
