"""Corrects llguidance's number ranges, and refuses the numbers that it would write wrongly."""

from decimal import ROUND_DOWN, Decimal
from typing import Any

MAX_EXACT = 2**53  # llguidance holds numbers as doubles
MAX_LISTED = 1000
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def check_numbers(schema: dict[str, Any], path: str) -> None:
    """Raises `ValueError` if this level of a schema needs a number that a double cannot hold exactly."""
    inexact = [key for key in ("const", "enum", "multipleOf") if _holds_inexact(schema.get(key))]
    inexact += [key for key, bound in _bounds(schema) if _outward(key) * bound <= -MAX_EXACT]
    if inexact:
        raise ValueError(f"the keyword {inexact[0]!r} at {path} needs a number past 2^53, which would lose digits.")


def mend_range(schema: dict[str, Any]) -> None:
    """Corrects one level of a schema in place.

    Valid numbers that llguidance would reject are listed beside the range.
    """
    for inclusive, exclusive in (_LOWER, _UPPER):
        if schema.get(exclusive) is True and inclusive in schema:  # as in draft 4 and OpenAPI 3.0
            schema[exclusive] = schema.pop(inclusive)
    for key, bound in _bounds(schema):
        if abs(bound) >= MAX_EXACT:  # as for a 64-bit integer
            schema[key] = _outward(key) * (MAX_EXACT - 1)
    barred = _negative_multiples(schema)
    if schema.get("type") != "integer":
        barred += _beginnings_of_bounds(schema)
        _make_inclusive(schema)
    step = _step(schema)
    valid = [one for one in dict.fromkeys(barred) if _is_within(float(one), schema) and not (step and one % step)]
    only_listed = step and any(key in _UPPER and not _is_within(0, {key: bound}) for key, bound in _bounds(schema))
    if valid or only_listed:
        keys = [*_LOWER, *_UPPER, "multipleOf"] if step else [*_LOWER, *_UPPER]
        own_range = {key: schema.pop(key) for key in keys if key in schema}
        listed = {"enum": [int(one) if one == int(one) else float(one) for one in valid]}
        schema["allOf"] = [*schema.get("allOf", []), listed if only_listed else {"anyOf": [own_range, listed]}]


def _negative_multiples(schema: dict[str, Any]) -> list[Decimal]:
    """Returns the negative multiples nearest to zero that the upper bound allows. llguidance itself writes none."""
    if not (step := _step(schema)):
        return []
    first = max([1, *(int(-Decimal(str(bound)) / step) for key, bound in _bounds(schema) if key in _UPPER)])
    return [-step * count for count in range(first, first + MAX_LISTED)]


def _beginnings_of_bounds(schema: dict[str, Any]) -> list[Decimal]:
    """Returns each bound with its last digits cut off. Below a bound of 0.257, llguidance rejects 0.25 and 0.2."""
    outer = [Decimal(str(bound)) for key, bound in _bounds(schema) if _outward(key) * bound > 0]
    return [
        bound.quantize(Decimal(10) ** -digits, ROUND_DOWN)
        for bound in outer
        for digits in range(1, -int(bound.normalize().as_tuple().exponent))
    ]


def _make_inclusive(schema: dict[str, Any]) -> None:
    """Replaces an exclusive bound on the side of zero with the next number of 15 digits.

    For the range above 0 and up to 0.5, llguidance would allow 0.
    """
    for key, bound in _bounds(schema):
        if key.startswith("exclusive") and _outward(key) * bound <= 0:
            exact = Decimal(str(bound))
            step = Decimal(10) ** (exact.adjusted() - 14) if bound else Decimal("1e-15")
            nearest, inclusive = float(exact - _outward(key) * step), (_LOWER if key in _LOWER else _UPPER)[0]
            del schema[key]
            schema[inclusive] = (max if key in _LOWER else min)(nearest, schema.get(inclusive, nearest))


def _bounds(schema: dict[str, Any]) -> list[tuple[str, float]]:
    return [(key, schema[key]) for key in (*_LOWER, *_UPPER) if type(schema.get(key)) in (int, float)]


def _step(schema: dict[str, Any]) -> Decimal | None:
    """Returns `multipleOf`, or None if it is missing, not a number, or of an extreme size."""
    step = schema.get("multipleOf")
    return Decimal(str(step)) if isinstance(step, int | float) and step is not True and 1e-9 < step < 2**32 else None


def _outward(key: str) -> int:
    return -1 if key in _LOWER else 1


def _is_within(number: float, schema: dict[str, Any]) -> bool:
    margins = ((key, _outward(key) * (bound - number)) for key, bound in _bounds(schema))
    return all(margin > 0 if key.startswith("exclusive") else margin >= 0 for key, margin in margins)


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT
