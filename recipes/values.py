"""A setting as it was typed -> a value of its field's type."""

import json
import math
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from recipes.problems import suggest
from recipes.settings import Setting

BOOLEANS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "f", "n", "0"), False
)
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a mapping",
    list: "a list",
    str: "text",
}


def convert(setting: Setting, hint: Any, choices: Any = None) -> Any:
    """Raises `ValueError` with the rest of a sentence that starts with the key."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    value = setting.value
    spells_null = isinstance(value, str) and value.lower() in ("none", "null") and str not in kinds
    if (value is None or spells_null) and NoneType in kinds:
        return None
    if setting.words == () and bool not in kinds:
        raise ValueError("needs a value.")
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, Enum):
            choices, kinds = [member.value for member in kind], (str,)
    if choices:
        if str(value).lower() == "false" and "no" in choices:  # what a YAML library makes of a bare `no`
            return "no"
        if value not in (choices := list(choices)):
            raise ValueError(f"must be one of {', '.join(choices)}, not {value!r:.80}.{suggest(str(value), choices)}")
        return value
    # Text fits anything, so it is tried last, and a lone word stays text where a list would do too.
    for kind in sorted(kinds, key=lambda kind: (get_origin(kind) is list, kind is str, kind is not int)):
        try:
            return _as(kind, value)
        except TypeError:
            continue
    expected = " or ".join(
        dict.fromkeys(_NAMES[base] for kind in kinds if (base := get_origin(kind) or kind) in _NAMES)
    )
    quote = " Put a value with spaces in quotes." * (len(setting.words or ()) > 1)
    raise ValueError(
        f"must be {expected or 'set from Python'}, not {'empty' if value is None else repr(value)[:80]}.{quote}"
    )


def _as(kind: Any, value: Any) -> Any:
    """Raises `TypeError` where the value is not of this kind."""
    base = get_origin(kind) or kind
    if base in (dict, list) and isinstance(value, str) and value.lstrip().startswith("{" if base is dict else "["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}.") from error
    if base is list and value is not None:
        (item,) = get_args(kind)
        items = value if isinstance(value, list) else [value]
        return [_as(item, one) if item in _NAMES else one for one in items]
    if base in (dict, str) and isinstance(value, base):
        return value
    if base in (bool, Literal) and isinstance(value, str) and value.lower() in BOOLEANS:
        return BOOLEANS[value.lower()]
    if base in (int, float) and isinstance(value, str | int | float) and not isinstance(value, bool):
        return _number(base, str(value))
    raise TypeError


def _number(kind: type, text: str) -> int | float:
    try:
        return kind(int(text))
    except (ValueError, OverflowError):
        try:
            number = float(text.replace(".inf", "inf"))
        except ValueError:
            raise TypeError from None
    if math.isnan(number) or (kind is int and not number.is_integer()):
        raise TypeError
    return kind(number)
