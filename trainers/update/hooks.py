"""Telling a user's hooks on a module from those by which libraries gather its weights or capture its outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from trainers.replacing import replaced

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_hooks = attrgetter(*_KINDS)
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "deepspeed.", "peft.")


def has_users_hooks(module: Any) -> bool:
    return any(_is_users(hook) for hooks in _hooks(module) if hooks for hook in hooks.values())


@contextmanager
def without_users_hooks(module: Any) -> Iterator[None]:
    kept = {kind: {key: hook for key, hook in vars(module)[kind].items() if not _is_users(hook)} for kind in _KINDS}
    with replaced(vars(module), **kept if has_users_hooks(module) else {}):
        yield


def _is_users(hook: Any) -> bool:
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES)
