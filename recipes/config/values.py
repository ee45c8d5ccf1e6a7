"""Converts a setting to its field's type. Pydantic does the conversion, and this module words the errors."""

import json
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from recipes.config.settings import Setting
from recipes.problems import suggest

# Types are tried in this order. Text would accept any scalar so it comes late, but before a list of one word.
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a mapping",
    str: "text",
    list: "a list",
}


def convert(setting: Setting, hint: Any, choices: Any = None) -> Any:
    """Returns the value as the type `hint`, or raises `ValueError`. The caller puts the key in front of the message."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds: dict[Any, Any] = {bool if get_origin(one) is Literal else get_origin(one) or one: one for one in options}
    value = setting.value
    could_be_text = str in kinds and (not choices or value in choices)
    if NoneType in kinds and (value is None or (str(value).lower() in ("none", "null") and not could_be_text)):
        return None
    if setting.words == () and bool not in kinds:
        raise ValueError("needs a value.")
    if choices := [one.value for kind in kinds if issubclass(kind, Enum) for one in kind] or list(choices or ()):
        value = "no" if str(value).lower() == "false" and "no" in choices else value  # as YAML libraries write `no`
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {value!r:.80}.{suggest(str(value), choices)}")
        return value
    for kind in filter(kinds.__contains__, _KINDS):
        try:
            typed = TypeAdapter(kinds[kind] if kind is list else kind).validate_python(_shaped(value, kind))
        except ValidationError:
            continue
        if all(one == one for one in (typed if kind is list else [typed])):  # rejects NaN
            return typed
    expected = " or ".join(_KINDS[kind] for kind in kinds if kind in _KINDS) or "set from Python"
    quote = " Put a value with spaces in quotes." if len(setting.words or ()) > 1 else ""
    raise ValueError(f"must be {expected}, not {'empty' if value is None else repr(value)[:80]}.{quote}")


def _shaped(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] == {dict: "{", list: "["}.get(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}.") from error
    if isinstance(value, str) and kind in (int, float) and not value.lstrip("-").isdigit():
        with suppress(ValueError):
            return float(value.replace(".inf", "inf"))  # Pydantic takes neither `1e3` as whole nor YAML's `.inf`
    return [value] if kind is list and isinstance(value, str | dict) else value
