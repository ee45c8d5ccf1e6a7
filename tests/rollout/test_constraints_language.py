"""What a compiled constraint allows, token by token. No model is needed: every decoder draws from these masks."""

import json
import random
import re
from decimal import Decimal

import jsonschema
import numpy as np
import pytest

from rollout import Constraint
from rollout.constraints.masks import GrammarCompiler
from tests.helpers.models import END_OF_TURN, EOS, tiny_tokenizer
from tests.helpers.schemas import BOUNDS, random_range, random_schema

TOKENIZER = tiny_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"])
COMPILER = GrammarCompiler(TOKENIZER, len(TOKENIZER))
COMPILER.stop_ids = [EOS, END_OF_TURN]
THINK, END_THINK = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])
# Bytes that close something are likelier, so that most walks end. So are the digits that lie at the edges of ranges.
WEIGHTS = np.ones(len(TOKENIZER))
WEIGHTS[TOKENIZER('"]},0', add_special_tokens=False).input_ids] = 40, 10, 10, 10, 4
WEIGHTS[[EOS, END_OF_TURN, THINK, END_THINK]] = 2, 2, 60, 60


def walk(start, rng, most=150):
    """Random tokens under the masks, up to a stop token. None if it is cut off first."""
    matcher, tokens = start.deep_copy(), []
    for _ in range(most):
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        tokens += rng.choices(range(len(WEIGHTS)), WEIGHTS * allowed[: len(WEIGHTS)])
        matcher.consume_token(tokens[-1])
        assert not matcher.is_error(), matcher.get_error()
        if tokens[-1] in COMPILER.stop_ids:
            return tokens
    return None


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def accepts(start, text):
    matcher = start.deep_copy()
    return matcher.consume_tokens(TOKENIZER(text, add_special_tokens=False).input_ids) and matcher.is_accepting()


def compiled(**rule):
    return COMPILER.compile(Constraint(**rule)).start


def test_a_completion_that_stops_validates_against_its_schema():
    rng, checked = random.Random(0), 0
    for _ in range(300):
        try:
            start = compiled(json=(schema := random_schema(rng)))
        except ValueError:
            continue
        for tokens in filter(None, (walk(start, rng) for _ in range(6))):
            jsonschema.Draft202012Validator(schema).validate(json.loads(text_of(tokens)))
            checked += 1
    assert checked > 1000


def test_a_range_allows_the_numbers_in_it_and_no_others():
    rng = random.Random(0)
    steps = [Decimal(step) for step in ("0", "0.001", "0.007", "0.05", "0.2", "1")]
    near = {Decimal(str(bound)) + sign * step for bound in BOUNDS for step in steps for sign in (1, -1)}
    texts = sorted(f"{number.normalize():f}" for number in near)
    named = [{"exclusiveMinimum": 0, "maximum": 0.5}, {"minimum": -10, "maximum": 0.25}]
    stepped = [{"minimum": -10, "maximum": high, "multipleOf": step} for high in (-1, 0.257) for step in (3, 0.25)]
    for bounds in named + stepped + [random_range(rng) for _ in range(40)]:
        start, is_valid = compiled(json={"type": "number", **bounds}), jsonschema.Draft202012Validator(bounds).is_valid
        assert [text for text in texts if accepts(start, text) != is_valid(json.loads(text))] == [], bounds


def test_a_bound_may_be_made_exclusive_as_in_draft_4():
    start = compiled(json={"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5})
    assert [accepts(start, text) for text in ("0", "0.0", "0.01")] == [False, False, True]


def test_a_schema_that_crashes_llguidance_is_a_value_error():
    with pytest.raises(ValueError, match="Bad `json` constraint"):
        Constraint(json={"type": "number", "minimum": -1e15, "maximum": -1e14, "multipleOf": 1e-8})


def test_bounds_as_large_as_machine_integers_work():
    start = compiled(json={"type": "array", "maxItems": 2**31 - 1, "items": {"type": "integer", "maximum": 2**63 - 1}})
    assert [accepts(start, f"[1, {number}]") for number in (2**53 - 1, 2**63)] == [True, False]
    assert '"maxItems": 32000' in Constraint(json={"type": "array", "maxItems": 65_535})._lark


@pytest.mark.parametrize("kind", ["choice", "json"])
def test_thousands_of_options_work(kind):
    words = [f"w{n}" for n in range(2500)]
    start = compiled(choice=["", *words]) if kind == "choice" else compiled(json={"enum": words})
    assert {text_of(walk(start, random.Random(seed))).strip('"') for seed in range(9)} <= {"", *words}


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "const"),
        ({"enum": [{"id": -(10**18) - 1}]}, "enum"),
        ({"type": "integer", "minimum": 2**60}, "minimum"),
        ({"prefixItems": [{"type": "array", "maxItems": 1_000_000}] * 3}, "maxItems"),
        ({"type": "array", "minItems": 2**31 - 1}, "minItems"),
    ],
)
def test_what_llguidance_would_get_wrong_is_refused_by_name(schema, keyword):
    with pytest.raises(ValueError, match=f"'{keyword}'.* at #"):
        Constraint(json=schema)


@pytest.mark.parametrize(
    ("rule", "pattern", "by_token"),
    [
        ({"regex": r"<think>[^<]*</think>[0-9]+"}, None, True),
        ({"regex": r"(?s)^<think>\n.{0,3}<\/think>(yes|no)$"}, None, True),
        ({"regex": r"a*(<think>[ab]?</think>)?ab|<think>(c|d){2}"}, None, True),
        ({"regex": r"(?P<think>x)[<think>]</think>"}, None, True),
        ({"choice": ["<think>a</think>", 'b"</think>', "c"]}, '<think>a</think>|b"</think>|c', True),
        ({"grammar": 'start: "<think>" WORD /x?<\\/think>/\nWORD: /[a-c]{2}/'}, "<think>[a-c]{2}x?</think>", True),
        ({"grammar": "start: <think> /[a-c]/ </think>"}, "<think>[a-c]</think>", True),
        ({"grammar": 'root ::= "<think>" [a-c] "</think>"'}, "<think>[a-c]</think>", True),
        # Where no token can stand, or a special one would be missing from the text, it is spelled out.
        ({"regex": "(<think>a){1,2}</think>+"}, None, False),
        ({"grammar": 'start: TAG\nTAG: "<think>"'}, "<think>", False),
        ({"json": {"const": "<think>"}}, '"<think>"', False),
        ({"regex": "a<pad>b"}, None, False),
    ],
)
def test_text_that_is_an_added_token_matches(rule, pattern, by_token):
    start = compiled(**rule)
    walks = list(filter(None, (walk(start, random.Random(seed), 400) for seed in range(20))))
    assert all(re.fullmatch(pattern or rule["regex"], text_of(tokens)) for tokens in walks)
    assert {tokens[-1] for tokens in walks} == {EOS, END_OF_TURN}
    as_tokens = sum(token in (THINK, END_THINK) for tokens in walks for token in tokens)
    assert as_tokens == by_token * sum(len(re.findall("</?think>", text_of(tokens))) for tokens in walks)
    assert as_tokens or not by_token
