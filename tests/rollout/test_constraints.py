"""Constrained rollouts: valid output from every decoder, scored over the same allowed sets in training."""

import json
import re
import time
from array import array

import jsonschema
import numpy as np
import pytest
from datasets import Dataset
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from rollout import Constraint, Prompt, RolloutConfig, RolloutSampler, Sampling
from rollout.backends.vllm.supports import replay
from rollout.batching.groups import group_rows
from rollout.constraints import masks
from rollout.constraints.masks import GrammarCompiler
from rollout.prompts import EncodedRow
from tests.helpers.models import END_OF_TURN, EOS, gaps, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.resident import resident_decoder
from tests.helpers.schemas import SCHEMAS, Pet
from tests.helpers.training import GAP, build_trainer, logged
from trainers.setup.constraints import cell_constraint

pytestmark = pytest.mark.cpu
A = random_prompt(6)
TAGS = r"<a>[^<]{1,5}</a>\d{2}"


@pytest.fixture(scope="module")
def model():
    return tiny_model()


class TestEachDecoder:
    @pytest.fixture(scope="class", params=["engine", "transformers", "resident"])
    @classmethod
    def sampler(cls, request, model):
        config = RolloutConfig(decoder=request.param.replace("resident", "transformers"), max_model_len=256)
        with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
            if request.param == "resident":  # its loop, over the plain operations, with few pages so that rows wait
                sampler._core.backend._decoder = resident_decoder(model, max_rows=32, pages=64, page_size=16)
            yield sampler

    def test_every_finished_completion_passes_an_independent_validator(self, sampler):
        assert len(SCHEMAS) > 50
        rows = [Prompt(A, constraint=Constraint(json=schema)) for schema in SCHEMAS]
        completions = sampler.generate(rows, Sampling(max_tokens=120, logit_bias={EOS: 3}), n=2)
        assert sampler.stats.unique_prompts == len(SCHEMAS)
        finished = [(SCHEMAS[row // 2], c) for row, c in enumerate(completions) if c.finish_reason == "stop"]
        assert len(finished) == len(completions) - sampler.stats.cut_short > 0.8 * len(completions)
        for schema, completion in finished:
            jsonschema.validate(json.loads(completion.text), schema, format_checker=jsonschema.FormatChecker())

    @pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.97}, {"temperature": 0}], ids=str)
    def test_mixed_rows_carry_the_sets_that_they_were_drawn_from(self, sampler, model, settings):
        kinds = [
            (Constraint(regex=TAGS), TAGS),
            (Constraint(choice=["yes", 'no "way"', "是"]), 'yes|no "way"|是'),
            (Constraint(grammar='start: "(" start ")" | "x"'), r"(\(*)x\)*"),
            (Constraint(grammar='root ::= "n=" [0-9] [0-9]'), r"n=\d\d"),
        ]
        rows = [Prompt(A, constraint=constraint) for constraint, _ in kinds] + [Prompt(A, max_tokens=3)]
        completions = sampler.generate(rows, Sampling(max_tokens=40, **settings), n=2)
        assert gaps(model, completions).max() < 1e-3
        for row, completion in enumerate(completions[:8]):
            assert completion.finish_reason == "length" or re.fullmatch(kinds[row // 2][1], completion.text)
        forced = completions[0]
        assert (forced.logprobs[:3], [len(allowed) for allowed in forced.support[:3]]) == (
            pytest.approx([0] * 3),
            [1] * 3,
        )
        assert (completions[-1].support is None) == ("top_k" not in settings and "top_p" not in settings)

    @pytest.mark.parametrize("marker", ["<end>", "zz"], ids=["a special token", "text"])
    def test_a_model_may_think_before_its_answer(self, sampler, marker):
        tokenizer = tiny_tokenizer()
        bias = {tokenizer.convert_tokens_to_ids(marker if marker == "<end>" else "z"): 4.0}
        sampling = Sampling(max_tokens=100, logit_bias=bias, constraint=Constraint(choice=["7", "8"], after=marker))
        texts = [
            tokenizer.decode(c.token_ids) for c in sampler.generate([A], sampling, n=6) if c.finish_reason == "stop"
        ]
        assert any(text.index(marker) > 0 for text in texts)
        assert all(re.fullmatch(r"[ \n]{0,2}[78]</s>", text.split(marker, 1)[1]) for text in texts)

    def test_any_stop_token_of_the_model_ends_a_whole_match(self, sampler, model, monkeypatch):
        monkeypatch.setattr(model.generation_config, "eos_token_id", [EOS, END_OF_TURN])
        sampling = Sampling(max_tokens=9, logit_bias={END_OF_TURN: 30}, constraint=Constraint(regex="[ab]{2,}"))
        completions = sampler.generate([A], sampling, n=2)
        assert {(len(c.text), c.token_ids[-1], c.finish_reason) for c in completions} == {(2, END_OF_TURN, "stop")}

    def test_whitespace_cannot_run_away(self, sampler):
        bias = dict.fromkeys(tiny_tokenizer()(" \n\t", add_special_tokens=False).input_ids, 100)
        (completion,) = sampler.generate([A], Sampling(max_tokens=40, logit_bias=bias, constraint=Constraint(json=Pet)))
        assert Pet.model_validate_json(completion.text)

    def test_settings_that_would_end_a_row_early_are_refused(self, sampler):
        with pytest.raises(ValueError, match=r"Row 1: .*`stop`"):
            sampler.generate([A, Prompt(A, constraint=Constraint(regex="a"))], Sampling(stop="x"))


@pytest.mark.parametrize("decoder", ["engine", "transformers", "resident"])
def test_a_tokenizer_may_have_added_tokens_that_the_model_has_no_logits_for(decoder):
    """As in Gemma 3 1B, the logits fill their last word of a bitmask, and the next token would start another."""
    tokenizer, model = tiny_tokenizer(), tiny_model(vocab_size=288)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(28)])
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.add_tokens(["ab"])
    config = RolloutConfig(decoder=decoder.replace("resident", "transformers"), max_model_len=64)
    with RolloutSampler(model, tokenizer, config) as sampler:
        if decoder == "resident":
            sampler._core.backend._decoder = resident_decoder(model)
        for pattern in (TAGS, "[ab]{4}", "<image_soft_token>"):
            completions = sampler.generate([A], Sampling(max_tokens=40, constraint=Constraint(regex=pattern)), n=4)
            assert all(re.fullmatch(pattern, completion.text) for completion in completions)
            assert gaps(model, completions).max() < 1e-3


def accepts(constraint, text):
    tokenizer = tiny_tokenizer()
    matcher = GrammarCompiler(tokenizer, 260).compile(constraint).start.deep_copy()
    return matcher.consume_tokens(tokenizer(text, add_special_tokens=False).input_ids) and matcher.is_accepting()


def test_a_bounded_string_counts_characters_and_keeps_its_bound_beside_a_pattern():
    three = Constraint(json={"type": "string", "maxLength": 3})
    texts = ['"中文字"', r'"\n\"\\"', '"中文字a"', r'"\nabc"']
    assert [accepts(three, text) for text in texts] == [True, True, False, False]
    both = Constraint(json={"type": "string", "maxLength": 3, "pattern": "^a+$"})
    assert [accepts(both, text) for text in ('"aaa"', '"aaaa"', '"b"')] == [True, False, False]
    assert accepts(Constraint(json={"type": "string", "maxLength": 100_000}), '"' + "a" * 3000 + '"')


def test_a_date_is_a_real_day():
    date = Constraint(json={"type": "string", "format": "date"})
    days = [
        "2024-02-29",
        "2000-02-29",
        "2023-12-31",
        "0001-02-28",
        "2023-02-29",
        "1900-02-29",
        "0000-01-01",
        "2023-04-31",
    ]
    assert [accepts(date, f'"{day}"') for day in days] == [True] * 4 + [False] * 4


def test_equal_constraints_compile_once():
    compiler = GrammarCompiler(tiny_tokenizer(), 260)
    forms = [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema(), indent=2)]
    assert len({id(compiler.compile(Constraint(json=form))) for form in forms}) == 1


def test_many_rows_under_one_constraint_take_several_lanes(monkeypatch):
    monkeypatch.setattr(masks, "_MAX_LANES", 3)
    monkeypatch.setattr(masks, "_LANE_SECONDS", 1000)
    compiler, constraint = GrammarCompiler(tiny_tokenizer(), 260), Constraint(regex=TAGS)
    rows = [EncodedRow(array("i", [4 + row // 8]), 5, None, constraint) for row in range(64)]
    lanes = [[id(group.grammar) for group in group_rows(rows, call, False, compiler)[0]] for call in range(2)]
    assert lanes[0] == lanes[1]
    assert [lanes[0].index(lane) for lane in lanes[0]] == [0, 0, 2, 2, 4, 4, 0, 0]


FAR = {"type": "string", "maxLength": 512}


@pytest.mark.parametrize(
    "schema",
    [
        {**FAR, "maxLength": 511},
        {**FAR, "pattern": "^a{0,600}b$"},
        {**FAR, "minLength": 3},
        {**FAR, "enum": ["a", "b" * 600]},
        {"allOf": [FAR, {"pattern": "^(a|b{600})$"}]},
        {"anyOf": [FAR], "pattern": "^(a|b{600})$"},
        {"$defs": {"far": FAR}, "$ref": "#/$defs/far", "pattern": "^(a|b{600})$"},
    ],
)
def test_no_shortcut_is_taken_where_a_bound_could_bite_early(schema):
    assert GrammarCompiler(tiny_tokenizer(), 260).compile(Constraint(json=schema)).shortcut is None


@pytest.mark.parametrize(
    "rule",
    [
        {"json": FAR},
        {"json": {"anyOf": [FAR, {"type": "null"}], "title": "Optional"}, "after": "a"},
        {"json": {"type": "array", "items": {"$ref": "#/$defs/far"}, "minItems": 1, "$defs": {"far": FAR}}},
    ],
)
def test_a_shortcut_changes_no_mask_and_the_bound_still_holds(rule):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, constraint = tiny_model(vocab_size=len(tokenizer), hidden_size=32), Constraint(**rule)
    compiler, ends = GrammarCompiler(tokenizer, len(tokenizer)), [tokenizer.eos_token_id]
    groups, _ = group_rows([EncodedRow(array("i", A), 130, None, constraint)] * 4, 0, False, compiler)
    assert groups[0].grammar.shortcut
    samples = resident_decoder(model).decode(groups, Sampling(stop_token_ids=ends)).samples
    plain = replay({row: (groups[0].grammar.start, s.token_ids) for row, s in samples.items()}, len(tokenizer))
    for row, sample in samples.items():
        draws = np.arange(len(sample.token_ids))
        assert sample.support.bitmasks(draws, len(tokenizer), "cpu").equal(
            plain[row].bitmasks(draws, len(tokenizer), "cpu")
        )
    assert max(len(tokenizer.decode(sample.token_ids)) for sample in samples.values()) > 512


@pytest.mark.parametrize(("key", "target"), [("x-parts", "#/x-parts/a"), ("default", "#/default/a")])
def test_a_reference_may_not_lead_past_the_checks(key, target):
    with pytest.raises(ValueError, match=r"'\$ref' at # must point"):
        Constraint(json={key: {"a": {"type": "string", "maxLenght": 3}}, "$ref": target})


@pytest.mark.parametrize("target", ["#/$defs/a~1b/items", "#/%24defs/a~1b/items", "#digit"])
def test_references_may_be_nested_escaped_or_anchors(target):
    schema = {"$defs": {"a/b": {"type": "array", "items": {"$anchor": "digit", "enum": [1, 2]}}}, "$ref": target}
    assert [accepts(Constraint(json=schema), text) for text in "13"] == [True, False]


def test_our_slices_of_the_vocabulary_change_no_mask():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    compiler, unsliced = GrammarCompiler(tokenizer, len(tokenizer)), from_tokenizer(tokenizer, slices=[])
    rng = np.random.default_rng(0)
    for rule in ({"regex": "<a>[^<]*</a>"}, {"regex": "[^é,]{0,40},"}, {"json": {"type": "string", "maxLength": 60}}):
        grammar = compiler.compile(Constraint(**rule))
        ours, plain = grammar.start.deep_copy(), LLMatcher(unsliced, grammar.lark)
        for _ in range(15):
            mask = plain.compute_bitmask()
            assert ours.compute_bitmask() == mask
            token = int(rng.choice(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))))
            assert ours.consume_token(token)
            assert plain.consume_token(token)


@pytest.mark.parametrize("schema", [{"type": "null"}, {"enum": ["nullable", None]}, {"description": "Not null."}])
def test_a_dict_cell_may_speak_of_null(schema):
    assert cell_constraint(schema, "form", 0) == Constraint(json=schema)


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"json": {"type": "string", "maxlength": 3}}, "'maxlength' at # is not supported. Did you mean 'maxLength'"),
        ({"json": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}, "'uniqueItems' at #/properties/a"),
        ({"json": {"type": "string", "nullable": True}}, "'nullable'"),
        ({"json": {"type": "string", "format": "nope"}}, "format: nope"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json": {"oneOf": [{"type": "string"}, {"maxLength": 2}]}}, "oneOf"),
        ({"json": {"$ref": "other.json"}}, "must point inside"),
        ({"json": {"x-guidance": {"lenient": True}}}, "lenient"),
        ({"json": "{'type': 'string'}"}, "not valid JSON"),
        ({"json": nested(200)}, "nested more than 100"),
        ({"json": "[" * 100_000}, "nested more than 100"),
        ({"json": {"enum": ["x" * 2_000_000]}}, "The limit is"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "(" * 5000 + ")" * 5000}, "regex"),
        ({"choice": "yes"}, "list of strings"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "nonsense"}, "not GBNF"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_constraint_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        Constraint(**arguments)


def test_the_wait_for_a_compile_is_bounded(monkeypatch):
    from rollout.constraints import constraint

    monkeypatch.setattr(constraint, "COMPILE_SECONDS", 0.01)
    with pytest.raises(ValueError, match="to compile"):
        constraint.within_time(time.sleep, 1)


def test_a_constraint_that_nothing_meets_is_refused():
    with pytest.raises(ValueError, match="cannot be met"):
        GrammarCompiler(tiny_tokenizer(), 260).compile(Constraint(json={"$ref": "#"}))


def test_a_constrained_run_logs_no_gap_and_learns(tmp_path):
    def reward(completions, **_):
        return [float(text == '"yes"') for text in completions]

    constraint = {"enum": ["yes", "no", "maybe", "never"]}
    trainer = build_trainer(tmp_path, None, reward, constraint=constraint, max_steps=12, per_device_train_batch_size=16)
    trainer.train()
    trainer.sampler.close()
    rewards = logged(trainer, "reward")
    assert max(logged(trainer, GAP)) < 1e-3
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.3
    assert set(logged(trainer, "rollout/cut_short_share")) == {0}


@pytest.mark.parametrize("correction", [True, False])
def test_forced_tokens_carry_no_gradient(tmp_path, correction):
    rewards = iter(range(100))
    settings = {"vllm_structured_outputs_regex": "unlikely", "entropy_coef": 0.5, "max_completion_length": 12}
    trainer = build_trainer(
        tmp_path, None, lambda prompts, **_: [next(rewards) for _ in prompts], use_vllm=False, max_steps=1,
        vllm_importance_sampling_correction=correction, **settings,
    )  # fmt: skip
    trainer.train()
    assert (logged(trainer, "grad_norm"), logged(trainer, "entropy")) == ([0], [0])


def with_column(cells):
    return {
        "train_dataset": Dataset.from_list([{"prompt": "same", "form": cell} for cell in cells]),
        "eval_dataset": None,
    }


def test_each_row_takes_the_constraint_of_its_column(tmp_path):
    forms, seen = {'{"regex": "[ab]{2}"}': "[ab]{2}", '{"type": "boolean"}': "true|false", None: "(?s).*"}, []

    def reward(completions, form, completion_ids, **_):
        seen.extend(zip(form, completions, strict=True))
        return [ids[0] for ids in completion_ids]

    options = with_column(forms)
    trainer = build_trainer(
        tmp_path, None, reward, False, options, constraint_column="form", use_vllm=False, per_device_train_batch_size=12
    )
    trainer.train()
    assert {form for form, _ in seen} == set(forms)
    assert all(re.fullmatch(forms[form], text) for form, text in seen)
    assert max(logged(trainer, GAP)) < 1e-3


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["{}", "{}", '{"not": {}}'], {"constraint_column": "form"}, "Row 2 of column 'form': .*'not'"),
        ([{"type": "string"}, {"const": 1}], {"constraint_column": "form"}, "Row 0 .*JSON text"),
        (["{}"], {"constraint_column": "schema"}, "the columns are prompt, form"),
        (["{}"], {"constraint": {"regex": "a"}, "vllm_structured_outputs_regex": "b"}, "only one of"),
        (["{}"], {"constraint": {"regex": "a"}, "cache_implementation": "static"}, "`cache_implementation`"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_training(tmp_path, cells, settings, message):
    with pytest.raises(ValueError, match=message):
        build_trainer(tmp_path, trainer_options=with_column(cells), use_vllm=False, **settings)
