"""`Constraint`: what a completion must look like."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Thread
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from rollout.constraints.schema import for_llguidance, load_schema, without_far_bounds

MAX_CHARACTERS = 1 << 20
COMPILE_SECONDS = 5
_RULE_OPTIONS = 500  # the parser follows up to 2,000 at once. A terminal has no limit, but cannot hold added tokens.
KINDS = ("json", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """Takes exactly one of `json`, `regex`, `choice` and `grammar`, and checks it before any model sees it."""

    json: Any = field(default=None, compare=False)
    """A JSON schema: a dict, JSON text, or a Pydantic model."""
    regex: str | None = field(default=None, compare=False)
    choice: Sequence[str] | None = field(default=None, compare=False)
    grammar: str | None = field(default=None, compare=False)
    """A grammar in Lark or GBNF syntax."""
    after: str | None = None
    """The model writes freely up to and including this text, such as "</think>", and is constrained from there."""
    _lark: str = field(init=False, repr=False)
    _loose: tuple[str, int] | None = field(default=None, init=False, repr=False, compare=False)
    """A simpler grammar, and the number of bytes up to which it allows the same texts."""

    def __post_init__(self) -> None:
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise ValueError(f"A `Constraint` takes exactly one of {', '.join(KINDS)}, and got {len(given)}.")
        if self.after is not None and not (isinstance(self.after, str) and self.after):
            raise ValueError(f"`after` must be a non-empty string, not {self.after!r}.")
        try:
            source = getattr(self, given[0])
            _check_size(source)
            if given == ["json"]:
                object.__setattr__(self, "json", source := load_schema(source))
            object.__setattr__(self, "_lark", _to_lark(given[0], source))
            _check_size(self._lark)
            # A token that a grammar names can only be checked against a tokenizer, which the sampler does.
            if (problem := _problem_with(self._lark)) and not (given == ["grammar"] and "token" in problem):
                raise ValueError(problem)
            if given == ["json"] and (loose := without_far_bounds(source)):
                object.__setattr__(self, "_loose", (_to_lark("json", loose[0]), loose[1]))
        except ValueError as error:
            raise ValueError(f"Bad `{given[0]}` constraint: {error}") from error


@lru_cache(1024)
def _problem_with(lark: str) -> str | None:
    failed, messages = within_time(llguidance.LLMatcher.validate_grammar_with_warnings, lark)
    return first_lines(messages[0]) if failed else None


def within_time(function: Any, *args: Any) -> Any:
    """Calls into llguidance, and waits at most `COMPILE_SECONDS`.

    The call bounds its own work, and runs without the GIL.
    """
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(function(*args))
        except Exception as error:
            result.set_exception(error)
        except BaseException as panic:  # a Rust panic
            result.set_exception(ValueError(f"llguidance cannot compile it ({first_lines(str(panic))})."))

    Thread(target=run, daemon=True).start()
    try:
        return result.result(COMPILE_SECONDS)
    except TimeoutError:
        raise ValueError(f"it takes more than {COMPILE_SECONDS} s to compile.") from None


def first_lines(message: str) -> str:
    """Returns the start of an llguidance error, without the whole grammar that it goes on to quote."""
    return " ".join(message.split("\n   1 |")[0].split())[:500]


def _check_size(source: Any) -> None:
    if isinstance(source, str) and len(source) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(source)} characters. The limit is {MAX_CHARACTERS}.")


def _to_lark(kind: str, source: Any) -> str:
    """Converts any kind of constraint to Lark. Every decoder gets this one grammar, so all accept the same language."""
    if kind == "json":
        return f"start: %json {json.dumps(for_llguidance(source))}"
    if kind == "choice":
        if not isinstance(source, list | tuple) or not source or not all(isinstance(text, str) for text in source):
            raise ValueError(f"it must be a non-empty list of strings, not {source!r:.60}.")
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in source)
        return f"start: {options}" if len(source) <= _RULE_OPTIONS else f"start: CHOICE\nCHOICE: {options}"
    if not isinstance(source, str):
        raise ValueError(f"it must be a string, not {type(source).__name__}.")
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(source, '')}/"
    try:
        return any_to_lark(source)
    except Exception as error:  # the converter has no error class of its own for every case
        raise ValueError(f"it has no Lark `start` rule, and is not GBNF either ({error}).") from error
