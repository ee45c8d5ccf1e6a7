"""Standing in for an object's attributes during one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(attributes: dict[str, Any], **stand_ins: Any) -> Iterator[None]:
    """Pass `vars(owner)`. Afterwards it is exactly as it was, so a user's model or trainer keeps nothing of ours."""
    before = {name: attributes[name] for name in stand_ins if name in attributes}
    attributes.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins.keys() - before.keys():
            del attributes[name]
        attributes.update(before)
