"""Checking a JSON schema. llguidance refuses the keywords that it knows and cannot enforce, but skips all others."""

import copy
import difflib
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from rollout.constraints.numbers import check_numbers, mend_range

MAX_DEPTH = 100  # of JSON nesting, which is about 50 levels of objects
MAX_ITEMS = 32_000  # llguidance makes rules for each item up to a bound, and has room for 65,535
_NO_BOUND = 1 << 24  # items, more than any completion could hold

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_LISTS = {"anyOf", "allOf", "oneOf", "prefixItems"}
_SCHEMAS = {"items", "additionalProperties", "additionalItems"}
_RULES = {
    "type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems",
    "minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf",
}  # fmt: skip
# These describe a value without restricting it.
_NOTES = {
    "$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples", "deprecated",
    "readOnly", "writeOnly", "discriminator",
}  # fmt: skip
_KNOWN = _SCHEMA_MAPS | _SCHEMA_LISTS | _SCHEMAS | _RULES | _NOTES
# An anchor, or a path through schemas alone. What stands under any other key, such as an `x-` one, is not checked.
_NAMED = "|".join(map(re.escape, _SCHEMA_MAPS | _SCHEMA_LISTS))
_REFERENCE = re.compile(rf"#([^/]+|(/(({_NAMED})/[^/]*|items/\d+|{'|'.join(_SCHEMAS)}))*)")
_ALTERNATIVES = {"anyOf", "$ref", "enum", "const"}
_FAR_BOUND = 512  # characters
# Free whitespace lets a model spend its whole budget on it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance's dates include the year 0, and 29 February of any year.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR, _LEAP_YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])", f"(..{_FOURS}|{_FOURS}00)"
_REAL_DAY = f"^({_YEAR}-(1.|0[^2]|02-[01]|02-2[0-8])|{_LEAP_YEAR}-02-29)"


def load_schema(source: Any) -> dict[str, Any]:
    """Returns a checked copy of a schema that is given as a dict, as JSON text or as a Pydantic model."""
    if hasattr(source, "model_json_schema"):
        source = source.model_json_schema()
    try:
        schema = json.loads(source if isinstance(source, str) else json.dumps(source, allow_nan=False))
    except RecursionError:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema is not valid JSON ({error}).") from error
    if not isinstance(schema, dict):
        raise ValueError(f"a schema is a JSON object, not {schema!r:.60}.")
    if is_nested_deeper(schema, MAX_DEPTH):
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep.")
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict) or options.get("lenient") or options.get("coerce_one_of"):
        raise ValueError("`x-guidance` may set whitespace, but not `lenient` or `coerce_one_of`, which drop rules.")
    items = 0.0
    for inner, path in _schemas_in(schema, "#"):
        _check_keywords(inner, path)
        _check_counts(inner, path)
        check_numbers(inner, path)
        items += min(most, MAX_ITEMS) if (most := _count(inner, "maxItems")) < _NO_BOUND else 0
        if items > 2 * MAX_ITEMS:
            raise ValueError(f"the keyword 'maxItems' at {path} brings the schema's total past {2 * MAX_ITEMS} items.")
    return schema


def is_nested_deeper(value: dict[str, Any] | list[Any], limit: int) -> bool:
    """Returns whether the nesting exceeds `limit`. It goes level by level, so that no depth can overflow the stack."""
    level = [value]
    for _ in range(limit):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def for_llguidance(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema with bounded whitespace, only real days as dates, and ranges that llguidance gets right."""
    tightened = copy.deepcopy(schema)
    for inner, _ in list(_schemas_in(tightened, "#")):
        mend_range(inner)
        if _count(inner, "maxItems") >= _NO_BOUND:
            del inner["maxItems"]
        elif _count(inner, "maxItems") > MAX_ITEMS:
            inner["maxItems"] = MAX_ITEMS
        if inner.get("format") in ("date", "date-time"):
            inner["allOf"] = [*inner.get("allOf", []), {"pattern": _REAL_DAY}]
    return {"x-guidance": _COMPACT, **tightened}


def without_far_bounds(schema: dict[str, Any]) -> tuple[dict[str, Any], int] | None:
    """Returns the schema without its large `maxLength`s, and the least of them, up to which both allow the same texts.

    Returns None unless each such string could end anywhere. One that must also match a pattern may run out of room.
    """
    loose = copy.deepcopy(schema)
    parts, bounds = [part for part, _ in _schemas_in(loose, "#")], []
    for part in parts:
        rules = (part.keys() & _KNOWN) - _NOTES - {"type", "$defs", "definitions"}
        if rules & {"allOf", "oneOf", "patternProperties"} or (len(rules) > 1 and rules & _ALTERNATIVES):
            return None  # several schemas hold for one value
        if rules == {"maxLength"} and isinstance(part["maxLength"], int) and part["maxLength"] >= _FAR_BOUND:
            bounds.append(part.pop("maxLength"))
    return (loose, min(bounds)) if bounds else None


def _schemas_in(schema: Any, path: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields a schema and all those inside it, each with its path."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must be a schema, not {schema!r:.60}.")
    yield schema, path
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS | _SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
            if not isinstance(value, dict if keyword in _SCHEMA_MAPS else list):
                raise ValueError(f"the keyword {keyword!r} at {path} cannot hold {value!r:.60}.")
            for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _schemas_in(inner, f"{path}/{keyword}/{name}")
        elif keyword in _SCHEMAS:
            yield from _schemas_in(value, f"{path}/{keyword}")


def _check_keywords(schema: dict[str, Any], path: str) -> None:
    for keyword in schema:
        if keyword not in _KNOWN and not keyword.startswith("x-"):
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(keyword, _KNOWN, 1, 0.8))
            raise ValueError(f"the keyword {keyword!r} at {path} is not supported.{hint}")
    if not _REFERENCE.fullmatch(unquote(str(target := schema.get("$ref", "#")))):
        raise ValueError(
            f"the keyword '$ref' at {path} must point inside the schema, as into '$defs', not to {target!r:.60}."
        )


def _check_counts(schema: dict[str, Any], path: str) -> None:
    if _count(schema, "minItems") > MAX_ITEMS:
        raise ValueError(f"the keyword 'minItems' at {path} can be at most {MAX_ITEMS}.")
    required = schema.get("required")
    has_free_names = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if has_free_names and _count(schema, "minProperties") > 1 + (len(required) if isinstance(required, list) else 0):
        raise ValueError(
            f"the keyword 'minProperties' at {path} cannot be enforced, as the model could repeat a name of its own "
            "choosing. List the names under 'required'."
        )


def _count(schema: dict[str, Any], keyword: str) -> float:
    """Returns a keyword's number, or 0 if it has none. llguidance itself refuses a value that is not a number."""
    return schema[keyword] if isinstance(schema.get(keyword), int | float) else 0
