"""Gathering a user's mistakes, so that one run reports them all."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_SHOWN_ROWS = 10


class Problems(ValueError):
    """Several mistakes at once. Each argument is a message that names a cause and, if there is one, its fix."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class Findings(list[str]):
    """The error messages that have been collected so far."""

    @contextmanager
    def catching(self, subject: str = "", kind: type[Exception] = ValueError) -> Iterator[None]:
        try:
            yield
        except Problems as error:
            self.extend(error.args)
        except kind as error:
            cause = str(error) if isinstance(error, ValueError | OSError) else describe(error)
            self.append(f"{subject}: {cause}" if subject else cause)

    def add_row(self, message: str) -> None:
        """Adds the message for a bad row. Every row may be bad, so it raises `Problems` after a screenful."""
        if len(self) == _SHOWN_ROWS:
            raise Problems(*self, "More rows have problems. These are the first.")
        self.append(message)

    def raise_any(self) -> None:
        if self:
            raise Problems(*dict.fromkeys(self))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model or a file cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def nearest(word: str, known: Iterable[str], likeness: float = 0.7) -> str | None:
    by_lower = {name.lower(): name for name in known}
    return next((by_lower[match] for match in get_close_matches(word.lower()[:200], by_lower, 1, likeness)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    return f" Did you mean `{match}`?" if (match := nearest(word, known)) else ""
