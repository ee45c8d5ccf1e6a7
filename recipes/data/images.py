"""Opens an image as a table holds it, and puts a row's images where its text marks them."""

import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from recipes.data.prompts import Messages

_TAG = "<image>"


def open_image(stored: Any, folder: Path) -> Any:
    """Takes a path, a file's bytes, or a mapping with either, as Parquet files and verl's datasets have them."""
    if isinstance(stored, dict):
        if not stored.keys() & (keys := ("bytes", "path", "image")):
            raise ValueError(f"an image's mapping needs `bytes` or `path`, and has only {list(stored)!r:.200}.")
        stored = next(filter(None, map(stored.get, keys)), None)
    if not stored or isinstance(stored, Image.Image):
        return stored or None
    if not isinstance(stored, str | bytes):
        raise ValueError(f"an image is a path or a file's bytes, not {stored!r:.60}.")
    try:
        with Image.open(folder / stored if isinstance(stored, str) else io.BytesIO(stored)) as file:
            return file.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        name = f"{stored!r:.200}" if isinstance(stored, str) else f"of {len(stored)} bytes"
        raise ValueError(f"the image {name} cannot be opened: {error}") from error


def with_image_parts(messages: Messages) -> Messages:
    """Turns each `<image>` in a user's text into an image's place. TRL would put the images before any plain text."""
    if not _count_tags(messages):
        return messages
    return [one | {"content": _parts(one["content"])} if _is_users_text(one) else one for one in messages]


def check_tags(prompt: str | Messages, images: int) -> None:
    if (tags := _count_tags(prompt)) and tags != images:
        raise ValueError(f"the prompt has {tags} `{_TAG}` tags, and the row has {images} images.")


def _count_tags(prompt: str | Messages) -> int:
    texts = [prompt] if isinstance(prompt, str) else [one["content"] for one in prompt if _is_users_text(one)]
    return sum(text.count(_TAG) for text in texts)


def _is_users_text(message: dict[str, Any]) -> bool:
    return message["role"] == "user" and isinstance(message["content"], str)


def _parts(text: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({_TAG})", text))
    return [{"type": "image"} if piece == _TAG else {"type": "text", "text": piece} for piece in pieces]
