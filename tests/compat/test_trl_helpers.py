"""Each helper in `trainers.compat` does what it says to TRL's own trainer. A new release of TRL fails here first."""

import ast
import asyncio
import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from PIL import Image
from trl.trainer.callbacks import SyncRefModelCallback

import trainers
from rollout import Completion
from tests.helpers.episodes import ROWS, add, any_calls
from tests.helpers.families import family_model
from tests.helpers.images import with_images
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer
from tests.helpers.parity import LOSSES, half_flat, scripted
from tests.helpers.tools import calling_tokenizer
from tests.helpers.training import arguments, build_trainer, low_ids, prompts
from trainers.compat import (
    agents,
    backend,
    batches,
    configs,
    head,
    loss,
    overrides,
    phases,
    rewards,
    state,
    tool_loop,
    tools,
)
from trainers.compat.arguments import Arguments
from trainers.compat.token_loss import TokenLossInputs, check_token_loss, token_loss

COMPAT = Path(trainers.__file__).parent / "compat"
HALVES = range(8), range(4), range(4, 8)
INPUTS = [{"prompt": prompt, "level": len(prompt)} for prompt in ("ab", "abc") for _ in range(4)]


def stock(folder, options=None, **settings):
    options = {"rollout_func": scripted(tools=True)} if options is None else options
    trainer = build_trainer(folder, stock=True, trainer_options=options, pad_to_multiple_of=4, **settings)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
    return trainer


def make_batch(trainer, inputs=INPUTS):
    return trainer._generate_and_score_completions(copy.deepcopy(inputs))


def test_every_helper_has_a_contract_test():
    """The kernels' wrappers are compared with the plain scan in `test_update_delta_net.py`."""
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    for path in set(COMPAT.glob("*.py")) - {COMPAT / "kernels.py"}:
        defined = [node.name for node in ast.parse(path.read_text()).body if hasattr(node, "name")]
        assert [name for name in defined if name[0] != "_" and not re.search(rf"\b{name}\b", tests)] == [], path.name


def test_no_other_module_reads_a_private_attribute_that_trl_sets(tmp_path):
    private = {name for name in vars(stock(tmp_path)) if name.startswith("_")}
    private -= set(re.findall(r"self\.(_\w+) = ", (COMPAT.parent / "trainer.py").read_text()))
    assert {"_logs", "_metrics", "_step", "_buffered_inputs"} <= private
    for path in (path for package in ("trainers", "recipes") for path in (COMPAT.parents[1] / package).rglob("*.py")):
        if path.parent != COMPAT:
            assert not private & set(re.findall(r"trainer\.(_\w+)", path.read_text())), path


def test_the_phases_together_make_trls_batch(tmp_path):
    whole, cut = stock(tmp_path), phases.Phases(trainer := stock(tmp_path))
    scored = cut.sample_and_score(copy.deepcopy(INPUTS))
    assert isinstance(scored, phases.Scored)
    assert scored.rewards[:, 0].tolist() == pytest.approx(low_ids(scored.generated.completion_ids))
    assert state.latest_samples(trainer) == []
    assert phases.longest_row(scored.generated) == max(
        len(a) + len(b) for a, b in zip(*scored.generated[:2], strict=True)
    )
    torch.testing.assert_close(cut.build_batch(scored), make_batch(whole))
    assert [prompt for prompt, *_ in state.latest_samples(trainer)] == [row["prompt"] for row in INPUTS]


def test_trl_prints_a_call_with_odd_arguments_only_once_it_is_made_printable(tmp_path, capsys):
    trainer = stock(tmp_path, log_completions=True)
    make_batch(trainer)
    call = {"type": "function", "function": {"name": "add", "arguments": 7}}
    trainer._logs["completion"].extend([[{"role": "assistant", "content": "", "tool_calls": [call]}]] * len(INPUTS))
    with pytest.raises(TypeError, match="not int"):
        trainer.log({})
    state.make_calls_printable(trainer)
    trainer.log({})
    assert "add(arguments=7)" in capsys.readouterr().out
    call["function"]["arguments"] = as_json = '{"a": 1}'
    state.make_calls_printable(trainer)
    assert call["function"]["arguments"] == as_json


def test_tokenizing_alone_gives_trls_ids_and_samples_nothing(tmp_path):
    trainer, texts, calls = stock(tmp_path, {}), [row["prompt"] for row in INPUTS], []
    expected = trainer._tokenize_prompts(texts)
    assert phases.Phases(trainer).tokenize(INPUTS) == expected
    assert not state.metrics_of(trainer)
    once = phases.tokenize_each_once(trainer, lambda own: calls.append(own) or trainer._tokenize_prompts(own), texts)
    assert (once, calls) == (expected, [["ab", "abc"]])


def test_micro_batches_join_to_the_rows_of_the_batch(tmp_path):
    trainer = stock(tmp_path, per_device_train_batch_size=4, steps_per_generation=2)
    batch = make_batch(trainer)
    trainer._prepare_inputs(copy.deepcopy(INPUTS))

    def rows(one):
        ids, mask, width = batches.padded(one)
        assert width == one["completion_ids"].size(1)
        counted = batches.loss_mask(one).sum(1).tolist()
        return sorted(
            zip([row[kept.bool()].tolist() for row, kept in zip(ids, mask, strict=True)], counted, strict=True)
        )

    assert (
        rows(batches.join(state.micro_batches(trainer))) == rows(batch) == rows(batches.select(batch, range(8)[::-1]))
    )
    assert batches.loss_mask(batch).sum() == batch["num_items_in_batch"] < batch["completion_mask"].sum()


def test_a_copy_of_a_row_has_an_image_of_its_own():
    row = {"images": [Image.new("RGB", (2, 2))], "level": 1}
    other = batches.copied(row)
    assert other == row
    other["images"][0].putpixel((0, 0), (9, 9, 9))
    assert other != row


def test_only_equal_images_become_one_object():
    red, palette = Image.new("RGB", (4, 2), "red"), Image.new("P", (4, 2))
    other_palette, tagged, dotted = palette.copy(), red.copy(), red.copy()
    other_palette.putpalette([1, 2, 3])
    tagged.info["exif"] = b"turned"
    dotted.putpixel((3, 1), (254, 0, 0))
    images = [red, Image.new("RGB", (2, 4), "red"), palette, other_palette, tagged, dotted]
    rows = [[{"content": [{"image": image}, {"text": "?"}]}] for image in images + batches.copied(images)]
    shared = batches.with_shared_images(rows)
    assert shared == rows
    assert [id(row[0]["content"][0]["image"]) for row in shared] == list(map(id, images)) * 2


def test_trl_copies_a_shared_image_once_and_a_users_code_gets_each_rows_own(tmp_path):
    def image_of(chat):
        return chat[0]["content"][0]["image"]

    def stop(prompts):
        raise LookupError(prompts)

    chats = [[{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (2, 2))}]}] for _ in range(4)]
    trainer = stock(tmp_path, {})
    shared, trainer._tokenize_prompts = phases.sharing_images(trainer, chats), stop
    with pytest.raises(LookupError) as stopped:
        trainer._generate(shared)
    (only,) = {id(image_of(chat)) for chat in stopped.value.args[0]}
    assert only not in {id(image_of(chat)) for chat in chats}
    assert phases.sharing_images(trainer, chats) is phases.sharing_images(stock(tmp_path), chats) is chats


def test_we_know_when_trl_makes_a_batch_and_can_put_it_anywhere_in_one(tmp_path):
    made = []
    settings = {"per_device_train_batch_size": 4, "steps_per_generation": 2, "num_iterations": 2}
    trainer = stock(tmp_path, reward=lambda completion_ids, **_: made.append(1) or low_ids(completion_ids), **settings)
    assert configs.micro_steps_per_batch(trainer.args) == 4

    def step():
        starts, before = state.starts_batch(trainer), len(made)
        assert state.is_inside_batch(trainer) != starts
        inputs = trainer._prepare_inputs(copy.deepcopy(INPUTS))
        assert len(made) - before == starts
        state.start_at(trainer, state.micro_step(trainer) + 1, state.micro_batches(trainer))
        return inputs

    seen = [step() for _ in range(6)]
    assert (len(made), seen[0] is seen[2]) == (2, True)
    kept = state.micro_batches(trainer)
    state.renew_batch(trainer)
    assert state.micro_batches(trainer) is not kept
    assert step() is kept[0]
    state.start_at(trainer, 4, None)
    step()
    assert len(made) == 3


def test_what_trl_logs_and_saves(tmp_path):
    trainer = stock(tmp_path, entropy_coef=0.1, max_steps=1)
    trainer.add_callback(SyncRefModelCallback(tiny_model(), trainer.accelerator))
    state.sync_reference_first(trainer)
    assert isinstance(trainer.callback_handler.callbacks[0], SyncRefModelCallback)
    assert state.changing_attributes(trainer).keys() == {"entropy_coef", "_last_world_entropy", "current_flos"}
    state.metrics_of(trainer)["mine"] += [1.0, 3.0]
    trainer.log({})
    assert (trainer.state.log_history[-1]["mine"], state.mode(trainer)) == (2.0, "train")
    assert configs.trl_default(arguments(tmp_path, temperature=0.5), "temperature") == 1.0


@pytest.mark.parametrize("is_chat", [False, True])
def test_reward_functions_get_what_we_would_give_them(tmp_path, is_chat):
    def reward(**arguments):
        given.update(arguments)
        return half_flat([row["prompt"] for row in INPUTS], arguments["completion_ids"])

    given, inputs = {}, [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in INPUTS]
    inputs, trainer = inputs if is_chat else INPUTS, stock(tmp_path, {}, reward=reward)
    scored = phases.Phases(trainer).sample_and_score(copy.deepcopy(inputs))
    ids = scored.generated.completion_ids
    texts = trainer.processing_class.batch_decode(ids, skip_special_tokens=True)
    completions = [rewards.as_completion(trainer, scored.prompts, SimpleNamespace(text=text)) for text in texts]
    ours = rewards.reward_arguments(trainer, inputs, scored.prompts, range(8), completions, ids)
    assert ours | {"log_extra": rewards.log_extra(trainer)} == given
    assert rewards.flat_groups(trainer, scored.rewards).tolist() == [True, False]
    assert rewards.group_size(trainer) == 4


class Backend:
    """It answers as our sampler's backend does, with one row that ends in a stop string and one that is cut off."""

    llm, syncs = backend.NoEngine(64), 0

    def sync_weights(self):
        self.syncs += 1

    def sleep(self):
        pass

    def generate(self, prompts, **_):
        ends = [backend.LastToken(9), 9, EOS, 11] * (len(prompts) // 4)
        rows = [Completion(ids, [7, end], [-1.0, -2.0], "stop") for ids, end in zip(prompts, ends, strict=True)]
        return backend.generated(prompts, rows)


def test_trl_samples_through_a_backend_of_ours_until_it_is_taken_out(tmp_path):
    args = arguments(tmp_path, trl.GRPOConfig, use_vllm=True, mask_truncated_completions=True)
    with backend.without_backend(args):
        trainer = trl.GRPOTrainer(tiny_model().train(), low_ids, args, prompts(), None, tiny_tokenizer())
    assert (args.use_vllm, hasattr(trainer, "vllm_generation"), loss.has_importance_ratio(trainer)) == (
        True,
        False,
        False,
    )
    backend.install(trainer, ours := Backend(), uses_importance_ratio=True)
    backend.count_as_ended(trainer, [backend.AnyLastToken()])
    batch = make_batch(trainer)
    assert batch["sampling_per_token_logps"][:, :2].tolist() == [[-1.0, -2.0]] * 8
    assert batch["completion_mask"].any(1).tolist() == [True, False, True, False] * 2
    assert [rewards.has_ended(trainer, [end]) for end in (backend.LastToken(9), 9, EOS)] == [True, False, True]
    trainer.state.global_step = 1
    backend.note_synced(trainer)
    make_batch(trainer)
    assert (ours.syncs, loss.has_importance_ratio(trainer)) == (1, True)
    backend.uninstall(trainer)
    assert "sampling_per_token_logps" not in make_batch(trainer)


def test_a_constructors_arguments_are_found_where_trl_takes_them(tmp_path):
    for kind in (trl.GRPOTrainer, trl.RLOOTrainer, trl.DistillationTrainer):
        names = kind.__init__.__code__.co_varnames[1:7]
        given = [arguments(tmp_path) if name == "args" else name for name in names]
        found = Arguments(None, kind.__init__, tuple(given), {})
        assert found.config is found["args"]
        assert all(found[name] == name for name in ("model", "train_dataset", "processing_class"))


def test_the_scoring_call_asks_the_model_as_our_stand_in_expects(tmp_path):
    def score(inputs, is_scored, sampling_mask):
        asked.append((sorted(inputs), is_scored, sampling_mask))

    trainer, asked = stock(tmp_path), []
    batch = make_batch(trainer)
    width = batch["completion_ids"].size(1)
    found = loss.score_rows(trainer, head.FusedHead(trainer.model, width, score), batch, compute_entropy=True)
    torch.testing.assert_close(found, loss.score_rows(trainer, trainer.model, batch, compute_entropy=True))
    ((names, is_scored, sampling_mask),) = asked
    assert (names, sampling_mask) == (["attention_mask", "input_ids"], None)
    assert torch.equal(is_scored, batch["completion_mask"].bool())
    assert (head.logit_scale(trainer.model.config), head.scored_vocab_size(trainer.model.config)) == (1.0, None)


def test_image_inputs_are_those_that_the_model_takes(tmp_path):
    trainer = build_trainer(tmp_path, family_model("qwen3_vl"), stock=True, trainer_options=with_images())
    row = trainer.train_dataset[0]
    expected = trainer.processing_class(text=["<s><end></s>"], images=[row["images"]], return_tensors="pt")
    found = head.image_inputs(trainer, [row["images"]], expected["input_ids"])
    assert torch.equal(found["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize("loss_type", LOSSES)
def test_a_loss_is_a_sum_over_rows_or_a_mean_as_we_say_and_ours_normalises_alike(tmp_path, loss_type):
    trainer = stock(tmp_path, loss_type=loss_type, gradient_accumulation_steps=2, per_device_train_batch_size=4)
    batch = make_batch(trainer)
    batch["advantages"] = torch.arange(1.0, 9.0)
    whole, *halves = (trainer.compute_loss(trainer.model, batches.select(batch, rows)) for rows in HALVES)
    assert isinstance(loss.describe_loss(trainer), loss.Loss)
    if loss_type != "bnpo":
        assert sum(halves).item() == pytest.approx(
            whole.item() * (1 if loss_type in loss.NORMALISED_BY_WHOLE_BATCH else 2)
        )
    assert loss.accumulation_divisor(trainer) == 1

    def terms(x):
        assert isinstance(x, TokenLossInputs)
        weights = {"cispo": x.logprobs, "sapo": 2 / trainer.args.sapo_temperature_pos * (1 + 0 * x.logprobs)}
        return -x.advantages * weights.get(loss_type, 1 + 0 * x.logprobs)

    check_token_loss(trainer, terms)
    trainer.token_loss_func = terms
    if loss_type != "vespo":  # whose weights are those of whole sequences. It is normalised as CISPO is.
        assert token_loss(trainer, trainer.model, batch).item() == pytest.approx(whole.item(), rel=1e-4)


def test_distillations_working_memory_follows_trls_tiles():
    assert 0 < loss.divergence_bytes(1) < loss.divergence_bytes(10**6) == loss.divergence_bytes(10**7)


@pytest.mark.parametrize(
    ("method", "kept"),
    [
        (None, (True, True, True)),
        ("_generate_single_turn", (False, True, True)),
        ("_generate_and_score_completions", (True, False, False)),
        ("_calculate_rewards", (True, True, False)),
    ],
)
def test_an_override_of_one_of_trls_methods_is_seen(tmp_path, method, kept):
    trainer = stock(tmp_path, {})
    trainer.__class__ = type("Mine", (trl.GRPOTrainer,), {method: lambda *_: None} if method else {})
    ours = type(trainer)
    found = overrides.keeps_rows(trainer), overrides.keeps_inputs(trainer, ours), overrides.keeps_columns(trainer, ours)
    assert found == kept
    assert not method or overrides.is_overridden(trainer, method)
    assert overrides.is_overridden_in_class(trainer, method or "_generate") == bool(method)
    assert not method or overrides.is_stock(getattr(trl.GRPOTrainer, method))


def test_trl_resets_the_environments_that_we_foresee(tmp_path):
    class Table:
        def reset(self, **row):
            resets.append((self, row))

        def ping(self) -> str:
            """Answer."""
            return "pong"

    resets, options = [], {"environment_factory": Table, "processing_class": calling_tokenizer(lambda *_: [])}
    trainer = stock(tmp_path, options | {"train_dataset": Dataset.from_list(ROWS)})
    foreseen = tools.coming_resets(trainer, ROWS)
    make_batch(trainer, ROWS)
    assert resets == foreseen
    assert [tool.__name__ for tool in tools.tools_by_environment(trainer)] == ["ping"]


def test_trls_tool_loop_gives_the_same_for_each_row_alone(tmp_path):
    def generate(prompt_ids, *_, **__):
        return [[80 + sum(ids) % 170, EOS] for ids in prompt_ids], [[-1.0, -1.0] for _ in prompt_ids], None

    class Hiding(trl.GRPOTrainer):
        _tool_call_loop = None

    options = {
        "tools": [add],
        "processing_class": calling_tokenizer(any_calls),
        "train_dataset": Dataset.from_list(ROWS),
    }
    trainer = stock(tmp_path, options, model=tiny_model(max_position_embeddings=4096), max_completion_length=300)
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"add": add}] * 8, [{}] * 8
    chats = [row["prompt"] for row in copy.deepcopy(ROWS)]  # the loop adds to them, and other tests read them
    prompt_ids = trainer._tokenize_prompts(chats)[0]
    ids, logprobs, _ = generate(prompt_ids)
    columns = chats, prompt_ids, ids, [[trainer._tokenizer.parse_response(one)] for one in ids], logprobs, None, None
    trainer._generate_single_turn = generate
    expected = trainer._tool_call_loop(*copy.deepcopy(columns))

    async def run_sync(call):
        return call()

    async def play(loop):
        while loop.wants_tools:
            answers = await loop.call_tools(run_sync)
            assert {type(answer) for answer in answers} == {tool_loop.Answer}
            if not loop.add_results(answers):
                break
            (ids,), (logprobs,), _ = generate([loop.prompt_ids + loop.completion_ids])
            loop.add_turn(ids, logprobs)
        return loop

    trainer.__class__, encode = Hiding, tool_loop.tool_result_encoder(trainer, trainer.processing_class)
    loops = [asyncio.run(play(tool_loop.RowLoop(trainer, Hiding, columns, row, encode))) for row in range(8)]
    assert tool_loop.join_loops(loops) == expected
    assert max(map(len, expected[2])) > 2


def test_a_copy_of_the_tokenizer_gets_trls_response_parser_if_there_is_one():
    unknown, known = tiny_tokenizer(), tiny_tokenizer()
    known.chat_template = trl.chat_template_utils.qwen3_chat_template
    assert agents.with_response_parser(unknown) is unknown
    assert "tool_calls" in agents.with_response_parser(known).response_template["fields"]
    assert not known.response_template


def test_a_reward_that_is_added_later_is_awaited_and_weighed(tmp_path):
    async def later(prompts, **_):
        return [100.0] * len(prompts)

    trainer = stock(tmp_path, {})
    agents.add_reward(trainer, later, "agent")
    assert agents.event_loop(trainer) is agents.event_loop(trainer)
    make_batch(trainer, [{"prompt": "a"}] * 8)
    assert state.metrics_of(trainer)["rewards/agent/mean"] == [100]
    assert 100 <= state.metrics_of(trainer)["reward"][0] < 102
    assert rewards.has_ended(trainer, [agents.end_token(trainer)])
