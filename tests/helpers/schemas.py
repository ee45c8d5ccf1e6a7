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

BOUNDS = [-1000, -10, -1.25, -1, -0.5, -0.057, 0, 0.003, 0.1, 0.2, 0.25, 0.257, 0.5, 1, 1.5, 3, 12.75, 340]


def random_range(rng):
    low, high = sorted(rng.sample(BOUNDS, 2))
    keys = rng.choice(["minimum", "exclusiveMinimum", None]), rng.choice(["maximum", "exclusiveMaximum", None])
    return {key: bound for key, bound in zip(keys, (low, high), strict=True) if key}


def random_schema(rng, depth=2):
    """Any mix of the keywords that are enforced. Some have no valid value, or cannot be enforced together."""

    def inner():
        return random_schema(rng, depth - 1)

    def counts(noun, most):
        low, high = sorted(rng.choices(range(most + 1), k=2))
        return {f"max{noun}": high} | ({f"min{noun}": low} if rng.random() < 0.7 else {})

    names = rng.sample(["a", "b", "é", 'q"', ""], rng.randint(1, 3))
    leaves = [
        lambda: {"type": "number", **random_range(rng)},
        lambda: {"type": "number", "allOf": [random_range(rng), random_range(rng)]},
        lambda: {"type": ["integer", "null"], **random_range(rng)},
        lambda: {
            "type": "integer",
            "minimum": rng.choice([0, 5]),
            "maximum": 2**63 - 1,
            "multipleOf": rng.randint(1, 9),
        },
        lambda: {"type": rng.choice(["integer", "number"]), "multipleOf": rng.choice([2, 0.25]), **random_range(rng)},
        lambda: {"type": "string", **counts("Length", 5)},
        lambda: {"type": "string", "pattern": rng.choice(["^[a-c]+$", "^x?[0-9]{2}", "é$"]), **counts("Length", 4)},
        lambda: {"enum": rng.sample(["yes", "", 0.25, -3, 2**53, None, True, [1], {"a": "\n"}], 3)},
        lambda: rng.choice(LEAVES),
    ]
    branches = [
        lambda: {"type": "array", "items": inner(), **counts("Items", 3)},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": rng.choice([False, inner()])},
        lambda: record(rng.sample(names, rng.randint(0, len(names))), **{name: inner() for name in names}),
        lambda: (
            record(**{name: inner() for name in names}) | {"additionalProperties": inner()} | counts("Properties", 4)
        ),
        lambda: {"type": "object", "additionalProperties": inner(), **counts("Properties", 3)},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
    ]
    return rng.choice(leaves + branches * 2 * (depth > 0))()
