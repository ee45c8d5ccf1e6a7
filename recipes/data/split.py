"""Records which prompts are trained on and which are held out. A prompt is identified by a hash, not by its row."""

import json
import math
from base64 import b64decode, b64encode
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from recipes.data.prompts import Messages

FILE = "prompt_split.json"
_KEY = np.dtype("<u8")
NO_KEYS = np.empty(0, _KEY)


@dataclass(frozen=True)
class Split:
    trained: np.ndarray
    """The keys of the prompts that a run was given to train on, and those of the runs that its model came from."""
    held_out: np.ndarray
    size: float | None
    """The `test_split_size` that chose them."""

    def write(self, file: Path) -> None:
        content = {"test_split_size": self.size, "held_out": _as_text(self.held_out), "trained": _as_text(self.trained)}
        file.write_text(json.dumps(content, indent=1) + "\n")

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            content = json.loads(file.read_bytes())
            return cls(_as_keys(content["trained"]), _as_keys(content["held_out"]), content["test_split_size"])
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{file} is damaged. Restore it, or copy that of one of the run's checkpoints.") from error


def _as_text(keys: np.ndarray) -> str:
    return b64encode(keys.astype(_KEY).tobytes()).decode()


def _as_keys(text: str) -> np.ndarray:
    return np.frombuffer(b64decode(text, validate=True), _KEY)


def prompt_key(prompt: str | Messages, images: list[Any], columns: dict[str, Any]) -> int:
    """Returns a prompt's hash, equal for plain text and a user's message of it. Runs store it, so it must never change.

    `columns` are those from which an environment makes the rest of the prompt.
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = [message | {"content": _parts(message["content"])} for message in messages]
    text = json.dumps([turns, images, columns], sort_keys=True, default=_describe)
    return int.from_bytes(blake2b(text.encode(), digest_size=_KEY.itemsize).digest(), "little")


def _parts(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [content.strip()]
    return [str(part.get("text", "")).strip() if part["type"] == "text" else part for part in content]


def _describe(value: Any) -> Any:
    """Returns a JSON form of the value for hashing. An image is identified by its pixels, not by its file name."""
    if isinstance(value, Image.Image):
        return [value.size, blake2b(value.convert("RGB").tobytes()).hexdigest()]
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def rows_for(size: float, total: int) -> int:
    """Returns how many rows `size` stands for. From 1 on it is a count, and below that a share of `total`."""
    return int(size) if size >= 1 else math.ceil(size * total)


def draw(keys: np.ndarray, count: int, earlier: Split) -> np.ndarray:
    """Returns whether each row is held out: whole prompts, at random, until they have `count` rows.

    No prompt that `earlier` trained on is chosen, and those that it held out are chosen first.
    """
    prompts, first_rows, sizes = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(first_rows)[np.random.default_rng(0).permutation(len(prompts))]
    order = order[~np.isin(prompts[order], earlier.trained)]
    is_new = ~np.isin(prompts[order], earlier.held_out)
    excess = np.maximum(sizes[order] - count, 0)  # a prompt that fills most of the data comes last
    order = order[np.lexsort((excess, is_new))]
    taken = np.searchsorted(np.cumsum(sizes[order]), count) + 1
    return np.isin(keys, prompts[order[:taken]])
