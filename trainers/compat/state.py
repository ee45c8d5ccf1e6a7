"""What TRL's trainers keep in private attributes: their logs, and their place in a batch."""

import json
from typing import Any

from trl.trainer.callbacks import SyncRefModelCallback

from trainers.compat.configs import micro_steps_per_batch, with_groups


def changing_attributes(trainer: Any) -> dict[str, Any]:
    """Those that TRL saves, and that a step changes before it has finished."""
    names = ("entropy_coef", "_last_world_entropy", "current_flos")
    return {name: getattr(trainer, name) for name in names if hasattr(trainer, name)}


def starts_batch(trainer: Any) -> bool:
    """Whether the next `_prepare_inputs` in training makes a new batch."""
    return trainer._buffered_inputs is None or trainer._step % _batch_length(trainer) == 0


def start_at(trainer: Any, micro_step: int, batch: list[Any] | None) -> None:
    """Without a `batch`, the next micro-batch samples one. TRL would go on with that of an earlier `train`."""
    # Given None, TRL works its place out from `global_step`, which is wrong once an epoch has ended in a short step.
    starts_batch = micro_step % _batch_length(trainer) == 0
    trainer._buffered_inputs, trainer._step = batch or ([] if starts_batch and micro_step else None), micro_step
    getattr(trainer, "_pending_extra_logs", {}).clear()
    getattr(trainer, "_pending_metrics", {}).clear()


def renew_batch(trainer: Any) -> None:
    """Makes the batch look newly sampled, so that the update plans its passes."""
    trainer._buffered_inputs = list(trainer._buffered_inputs)


def is_inside_batch(trainer: Any) -> bool:
    """Whether the next step trains on completions that have been sampled already."""
    return bool(trainer._buffered_inputs) and trainer._step % _batch_length(trainer) != 0


def sync_reference_first(trainer: Any) -> None:
    """A callback that raises at the end of a step then cannot keep the reference from following that step."""
    trainer.callback_handler.callbacks.sort(key=lambda callback: not isinstance(callback, SyncRefModelCallback))


def _batch_length(trainer: Any) -> int:
    return micro_steps_per_batch(with_groups(trainer.args))


def mode(trainer: Any) -> str:
    return "train" if trainer.model.training else "eval"


def metrics_of(trainer: Any, of_mode: str | None = None) -> dict[str, list[float]]:
    """Returns the lists whose means TRL logs, by default for the current mode."""
    return trainer._metrics[of_mode or mode(trainer)]


def latest_samples(trainer: Any) -> list[tuple[Any, Any, dict[str, float]]]:
    """Returns the prompts and completions of the completions table, each with its rewards by name."""
    logs = trainer._logs
    count = len(logs["prompt"])
    # TRL lists the scores of two rewards of one name together, so they cannot be told apart.
    names = [name for name in logs["rewards"] if trainer.reward_func_names.count(name) == 1]
    scores = {name: list(logs["rewards"][name]) for name in names if len(logs["rewards"][name]) == count}
    rows = enumerate(zip(logs["prompt"], logs["completion"], strict=True))
    return [(prompt, completion, {name: own[at] for name, own in scores.items()}) for at, (prompt, completion) in rows]


def make_calls_printable(trainer: Any) -> None:
    """TRL's table of completions raises at a tool call whose arguments are not an object, which a policy may write."""
    for messages in filter(lambda one: isinstance(one, list), trainer._logs["completion"]):
        for function in (call.get("function", {}) for one in messages for call in one.get("tool_calls") or ()):
            if not _is_object(function.get("arguments", {})):
                function["arguments"] = {"arguments": function["arguments"]}


def _is_object(arguments: Any) -> bool:
    """TRL takes a dict, or the JSON of one."""
    try:
        return isinstance(arguments, dict) or isinstance(json.loads(arguments), dict)
    except (TypeError, ValueError, RecursionError):
        return False


def micro_batches(trainer: Any) -> list[Any] | None:
    """Returns those that the latest batch was cut into. It is another list after each rollout."""
    return trainer._buffered_inputs


def micro_step(trainer: Any) -> int:
    return trainer._step
