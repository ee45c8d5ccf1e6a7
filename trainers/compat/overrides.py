"""Finding which of TRL's methods a user has replaced, and what that leaves us free to do."""

from functools import cache
from importlib import import_module
from typing import Any

from rollout.model.structure import homes

SCORER = "_get_per_token_logps_and_entropies"
_UPSTREAM = (
    "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "trl.trainer.distillation_trainer", "trl.extras.",
    "transformers.",
)  # fmt: skip


def is_overridden(trainer: Any, *methods: str) -> bool:
    """By a user's subclass, on the instance, or by patching TRL's class."""
    return bool(vars(trainer).keys() & methods) or is_overridden_in_class(trainer, *methods)


def keeps_rows(trainer: Any) -> bool:
    """Whether TRL's `_generate` returns the sampler's rows, in order. A stand-in on the instance comes only later."""
    has_own_turns = is_overridden(trainer, "_generate_single_turn", "_tool_call_loop")
    return not (trainer.rollout_func or has_own_turns or is_overridden_in_class(trainer, "_generate"))


def keeps_inputs(trainer: Any, ours: type) -> bool:
    """Whether no subclass between `ours` and TRL's trainer can change the rows that a batch is made from."""
    start = type(trainer).__mro__.index(ours)
    return not is_overridden_in_class(trainer, "_generate_and_score_completions", start=start)


def keeps_columns(trainer: Any, ours: type) -> bool:
    """Whether no subclass can change those rows on their way to the reward functions, either."""
    return keeps_inputs(trainer, ours) and not is_overridden_in_class(trainer, "_calculate_rewards")


def is_overridden_in_class(trainer: Any, *methods: str, start: int = 0) -> bool:
    found = (vars(owner).get(method) for owner in type(trainer).__mro__[start:] for method in methods)
    return not all(map(is_stock, filter(None, found)))


def is_stock(function: Any) -> bool:
    return all(home.startswith(_UPSTREAM) or home in _our_modules() for home in homes(function))


@cache
def _our_modules() -> set[str]:
    """Those that define our trainers. A user's module may have a name that begins as theirs do."""
    package = import_module("trainers")
    return {base.__module__ for name in package.__all__ for base in getattr(package, name).__mro__} - {"builtins"}
