"""Mending llguidance's number ranges, and refusing the numbers that it would write wrongly."""

from decimal import ROUND_DOWN, Decimal
from typing import Any

MAX_EXACT = 2**53  # llguidance holds numbers as doubles
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def check_numbers(schema: dict[str, Any], path: str) -> None:
    """One level of a schema."""
    inexact = [key for key in ("const", "enum", "multipleOf") if _holds_inexact(schema.get(key))]
    inexact += [key for key, bound in _bounds(schema) if _outward(key) * bound <= -MAX_EXACT]
    if inexact:
        raise ValueError(f"the keyword {inexact[0]!r} at {path} needs a number past 2^53, which would lose digits.")
    if "multipleOf" in schema and any(key in _LOWER and -MAX_EXACT < bound < 0 for key, bound in _bounds(schema)):
        raise ValueError(f"the keyword 'multipleOf' at {path} cannot give negative numbers. List them in an `enum`.")


def mend_range(schema: dict[str, Any]) -> None:
    """In place, for one level of a schema."""
    for key, bound in _bounds(schema):
        if abs(bound) >= MAX_EXACT:  # as for a 64-bit integer
            schema[key] = _outward(key) * (MAX_EXACT - 1)
    if schema.get("type") == "integer":
        return
    shorter: list[float] = []
    for key, bound in _bounds(schema):
        exact = Decimal(str(bound))
        if _outward(key) * bound > 0:
            # Below a bound of 0.257 it bars 0.25 and 0.2, the numbers with which the bound begins.
            cuts = range(1, -int(exact.normalize().as_tuple().exponent))
            shorter += [float(exact.quantize(Decimal(10) ** -digits, ROUND_DOWN)) for digits in cuts]
        elif key.startswith("exclusive"):
            # Above 0 and up to 0.5 it gives 0. So the bound becomes the next number of 15 digits.
            step = Decimal(10) ** (exact.adjusted() - 14) if bound else Decimal("1e-15")
            nearest, inclusive = float(exact - _outward(key) * step), (_LOWER if key in _LOWER else _UPPER)[0]
            del schema[key]
            schema[inclusive] = (max if key in _LOWER else min)(nearest, schema.get(inclusive, nearest))
    if shorter := [number for number in dict.fromkeys(shorter) if _is_within(number, schema)]:
        own_range = {key: schema.pop(key) for key, _ in _bounds(schema)}
        schema["allOf"] = [*schema.get("allOf", []), {"anyOf": [own_range, {"enum": shorter}]}]


def _bounds(schema: dict[str, Any]) -> list[tuple[str, float]]:
    return [(key, schema[key]) for key in (*_LOWER, *_UPPER) if type(schema.get(key)) in (int, float)]


def _outward(key: str) -> int:
    return -1 if key in _LOWER else 1


def _is_within(number: float, schema: dict[str, Any]) -> bool:
    margins = ((key, _outward(key) * (bound - number)) for key, bound in _bounds(schema))
    return all(margin > 0 if key.startswith("exclusive") else margin >= 0 for key, margin in margins)


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT
