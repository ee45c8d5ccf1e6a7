"""Varied JSON schemas, small enough that random draws finish them."""

import itertools

from pydantic import BaseModel, Field


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -7, "maximum": 340},
    {"type": "integer", "exclusiveMinimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "exclusiveMaximum": 3},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]+$", "maxLength": 3},
    {"type": "string", "format": "date"},
    {"enum": ["é", 'say "hi"', 3, None, [1]]},
    {"const": {"中": "文"}},
    {"type": ["null", "boolean"]},
    {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 5, "maximum": 6}]},
    {"oneOf": [{"type": "null"}, {"enum": ["a", "b"]}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 12}]},
]
TREE = {"$defs": {"node": record(["v"], v={"type": "boolean"}, next={"$ref": "#/$defs/node"})}, "$ref": "#/$defs/node"}


class Pet(BaseModel):
    name: str = Field(max_length=3)
    legs: int | None = Field(None, ge=0, le=8)
    model_config = {"extra": "forbid"}


SCHEMAS = [
    *LEAVES,
    *({"type": "array", "items": leaf, "minItems": 1, "maxItems": 3} for leaf in LEAVES),
    *(record(["a"], a=first, b=second) for first, second in itertools.pairwise(LEAVES)),
    *(
        record(outer=record(pair={"type": "array", "prefixItems": [leaf, LEAVES[0]], "items": False}))
        for leaf in LEAVES
    ),
    TREE,
    Pet.model_json_schema(),
]
