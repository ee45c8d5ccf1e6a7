"""Episodes at their own pace, against TRL's loop over the whole batch."""

import asyncio
import copy
import random
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextvars import ContextVar
from types import SimpleNamespace

import numpy as np
import pytest
import trl
from datasets import Dataset
from trl.chat_template_utils import add_response_schema, qwen3_5_think_chat_template

from rollout import Sampling
from rollout.backends.resident.launching import short_turns
from rollout.model.responses import parser_prefix
from tests.helpers.episodes import ROWS, WAIT, add, agent, any_calls, look
from tests.helpers.models import EOS, tiny_model, tiny_tokenizer
from tests.helpers.training import GAP, RATIO, arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOConfig, GRPOTrainer
from trainers.compat.tool_loop import tool_result_encoder
from trainers.generation import checking
from trainers.generation.sampling_masks import find_spans


@pytest.mark.parametrize("settings", [{}, {"tool_workers": 3, "max_tool_calling_iterations": 2}], ids=str)
def test_transcripts_masks_limits_and_errors_are_those_of_trls_loop(tmp_path, settings):
    trainer = agent(tmp_path, any_calls, tools=[add, look], **settings)

    def scripted(ids):
        rng = random.Random(str(ids))
        tokens = [rng.randrange(80, 260) for _ in range(rng.choice([1, 5, 90]))] + [EOS]
        return SimpleNamespace(token_ids=tokens, logprobs=[-rng.random() for _ in tokens])

    def submit(prompt, *_):
        (future := Future()).set_result([scripted(prompt.content)])
        return future

    def generate(prompts, *_, **__):
        return [scripted(ids).token_ids for ids in prompts], [scripted(ids).logprobs for ids in prompts], None

    prompts = [[{"role": "user", "content": str(row)}] for row in range(40)]
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"add": add}] * 40, [{"look": look}] * 40
    prompt_ids = trainer._tokenize_prompts(prompts)[0]
    completion_ids, logprobs, _ = generate(prompt_ids)
    completions = [[trainer._tokenizer.parse_response(ids)] for ids in completion_ids]
    ours = prompts, prompt_ids, completion_ids, completions, logprobs, None, None
    trls = copy.deepcopy(ours)
    trainer.sampler.submit_in_stream = submit
    found = trainer._tool_call_loop(*ours)
    trainer._generate_single_turn = generate
    assert found == trl.GRPOTrainer._tool_call_loop(trainer, *trls)
    assert ours[0] == trls[0]
    assert 10 < found[6] < found[5]
    assert settings or max(map(len, found[2])) == 400


def test_a_call_whose_arguments_are_no_object_can_be_logged(tmp_path, capsys):
    agent(tmp_path, lambda *_: [("add", 7)], tools=[add], log_completions=True, max_tool_calling_iterations=1).train()
    assert "add(arguments=7)" in capsys.readouterr().out


def test_a_seed_repeats_a_run_whatever_the_tools_take(tmp_path):
    def run():
        trainer = agent(tmp_path, any_calls, tools=[add, look], max_steps=2)
        trainer.train()
        assert min(logged(trainer, "tools/call_frequency")) > 1
        assert min(logged(trainer, "rollout/tool_wait_seconds")) >= 0
        return (
            list(trainer._logs["completion"]),
            logged(trainer, "completions/mean_length"),
            trainer.sampler.state_dict(),
        )

    assert run() == run()


def test_a_slow_tool_holds_up_only_its_own_episode_and_resets_overlap(tmp_path):
    seen = SimpleNamespace(resets=0, slow=None, others=0, threads=set())

    async def until(is_met):
        deadline = time.monotonic() + WAIT
        while not is_met() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return is_met()

    class Room:
        async def reset(self, **_):
            seen.resets += 1
            return f" together: {await until(lambda: seen.resets == 8)}"

        async def wait(self) -> bool:
            """Wait."""
            if seen.slow is None:
                seen.slow = False
                seen.slow = await until(lambda: seen.others == 7 * 2)
            return True

        def count(self) -> int:
            """Count."""
            seen.others += 1
            seen.threads.add(threading.current_thread())
            return 0

    def calls(_, history):
        return [[("wait", {})], [("count", {})], [("count", {})], []][history.count("<tool_response>")]

    trainer = agent(tmp_path, calls, environment_factory=Room, max_completion_length=600)
    trainer.train()
    assert seen.slow
    assert seen.threads == {threading.main_thread()}
    assert all("together: True" in str(prompt) for prompt in trainer._logs["prompt"])
    assert all("reset" not in vars(room) for room in trainer.environments)


def test_with_workers_synchronous_tools_and_resets_overlap(tmp_path):
    meeting, resets = threading.Barrier(4, timeout=WAIT), []

    class Room:
        def reset(self, prompt, **_):
            meeting.wait()
            resets.append(self)
            self.prompt = prompt

        def meet(self) -> int:
            """Meet."""
            return meeting.wait()

    def calls(_, history):
        return [("meet", {})] * ("<tool_response>" not in history)

    trainer = agent(tmp_path, calls, environment_factory=Room, tool_workers=4)
    trainer.train()
    assert logged(trainer, "tools/failure_frequency") == [0]
    assert sorted(map(id, resets)) == sorted(map(id, trainer.environments))
    assert all(
        room.prompt[0]["content"] in str(text)
        for room, text in zip(trainer.environments, trainer._logs["prompt"], strict=True)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_in_a_tool_ends_every_episode(tmp_path, workers):
    def stop() -> None:
        """Stop."""
        raise KeyboardInterrupt

    trainer = agent(
        tmp_path, lambda ids, _: [("stop" if ids[0] % 3 else "gone", {})], tools=[stop], tool_workers=workers
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    for thread in threading.enumerate():
        if thread.name in ("volley-tasks", "volley-decode"):
            thread.join(WAIT)
    assert not [thread for thread in threading.enumerate() if thread.name in ("volley-tasks", "volley-decode")]
    assert len(trainer.sampler.generate(["a"])) == 1


@pytest.mark.parametrize("in_lockstep", [False, True])
def test_a_limit_in_generation_kwargs_is_for_each_turn(tmp_path, in_lockstep):
    def calls(_, history):
        return [("gone", {})] * (history.count("<tool_response>") < 2)

    trainer = agent(tmp_path, calls, tools=[add], generation_kwargs={"max_tokens": 3, "ignore_eos": True})
    if in_lockstep:
        trainer._generate_single_turn = trainer._generate_single_turn
    trainer.train()
    assert logged(trainer, "completions/min_length") == [3 * 3]


@pytest.mark.parametrize(
    ("settings", "in_lockstep"),
    [({"tools": [add, look]}, False), ({"tools": [add, look]}, True), ({"stream_rewards": True}, False)],
)
def test_a_rows_draws_are_searched_for_only_where_trl_drives_the_turns(tmp_path, monkeypatch, settings, in_lockstep):
    trainer = agent(tmp_path, any_calls, top_k=100, dynamic_sampling=1, **settings | RATIO)
    if in_lockstep:
        trainer._generate_single_turn = trainer._generate_single_turn
    searches, spans_of = [], checking.spans_of

    def compared(trainer, rollout, generated):
        found = spans_of(trainer, rollout, generated)
        assert found == find_spans(rollout.draws, generated.prompt_ids, generated.completion_ids)
        assert (max(map(len, found)) > 1) == ("tools" in settings)
        return found

    monkeypatch.setattr(checking, "find_spans", lambda *args: searches.append(args) or find_spans(*args))
    monkeypatch.setattr(checking, "spans_of", compared)
    trainer.train()
    assert bool(searches) == in_lockstep
    assert max(logged(trainer, GAP)) < 1e-3


def test_rows_that_a_subclass_reorders_keep_their_own_draws(tmp_path):
    class Reversing(trl.GRPOTrainer):
        def _generate(self, prompts):
            return tuple(part and part[::-1] for part in super()._generate(prompts[::-1]))

    class Fast(GRPOTrainer, Reversing): ...

    args = arguments(tmp_path, decoder="transformers", top_k=20, max_steps=1, **RATIO)
    trainer = Fast(tiny_model(), low_ids, args, prompts(), None, tiny_tokenizer())
    trainer.train()
    assert max(logged(trainer, GAP)) < 1e-3


def test_equal_prompts_are_tokenized_once_for_each_environment(tmp_path):
    class Plain:
        def reset(self, **_):
            return None

    class Searching(Plain):
        def search(self) -> str:
            """Look something up."""
            return ""

    def tokenize(prompts):
        found.extend(
            way(trainer, prompts)[0] for way in (GRPOTrainer._tokenize_prompts, trl.GRPOTrainer._tokenize_prompts)
        )
        raise StopIteration

    trainer, found = agent(tmp_path, lambda *_: [], environment_factory={"plain": Plain, "search": Searching}), []
    trainer._tokenize_prompts = tokenize
    with pytest.raises(StopIteration):
        trainer._generate_and_score_completions(
            [ROWS[0] | {"environment": name} for name in ("plain", "search") for _ in range(4)]
        )
    assert found[0] == found[1]
    assert found[0][3] != found[0][4]


def test_a_tools_result_is_encoded_as_trl_does_when_the_templates_date_changes(tmp_path):
    trainer, result = agent(tmp_path, any_calls, tools=[add]), [{"role": "tool", "name": "add", "content": "3"}]
    trainer.chat_template = "{{ today }}" + trainer.chat_template
    encode = tool_result_encoder(trainer, trainer.processing_class)
    for trainer.chat_template_kwargs["today"] in ("Monday", "Monday", "Tuesday"):
        assert encode(result) == trainer._get_tool_suffix_ids(result)


@pytest.mark.parametrize("seconds", [0.005, 0.000249, 0.00001])
def test_the_decoder_puts_back_how_long_a_thread_may_keep_the_gil(seconds):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(seconds + 1e-7)
    try:
        before, first, second = sys.getswitchinterval(), short_turns(), short_turns()
        first.__enter__(), second.__enter__()  # two decoders' steps, which overlap
        assert sys.getswitchinterval() <= 0.001
        first.__exit__(None, None, None), second.__exit__(None, None, None)
        assert sys.getswitchinterval() == before
    finally:
        sys.setswitchinterval(usual + 1e-7)


def test_tool_workers_is_a_count(tmp_path):
    with pytest.raises(ValueError, match="`tool_workers` must be a whole number"):
        GRPOConfig(tmp_path, use_cpu=True, tool_workers=-1)


def test_a_tool_shares_no_tokenizer_with_the_episodes_and_may_sample_with_its_own_settings(tmp_path):
    def ask() -> str:
        """Ask."""
        trainer.processing_class.backend_tokenizer.enable_truncation(5)
        trainer.processing_class.set_truncation_and_padding = lambda **_: None  # as if it came too early each time
        return trainer.sampler.generate([[5]], Sampling(max_tokens=1, temperature=0.5))[0].finish_reason

    trainer = agent(
        tmp_path, lambda _, history: [("ask", {})] * ("<tool_response>" not in history), tools=[ask], **RATIO
    )
    trainer.train()
    (batch,) = trainer._buffered_inputs
    assert all("</tool_response>" in text for text in trainer.processing_class.batch_decode(batch["completion_ids"]))
    assert logged(trainer, "tools/failure_frequency") == [0]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_environment_is_reset_once_with_the_row_that_a_subclass_has_changed(tmp_path, is_async):
    class Room:
        def reset(self, maze, **_):
            walls.append(maze[5000])
            return f" walls: {maze[5000]}"

    class AsyncRoom:
        async def reset(self, **row):
            return Room().reset(**row)

    class Building(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            for row in inputs:
                row["maze"][5000] = 7
            return super()._generate_and_score_completions(inputs)

    trainer = agent(tmp_path, lambda *_: [], environment_factory=AsyncRoom if is_async else Room, tool_workers=2)
    trainer.__class__, walls = type("Fast", (GRPOTrainer, Building), {}), []
    trainer._generate_and_score_completions([ROWS[0] | {"maze": np.zeros(10_000, int)} for _ in range(8)])
    assert walls == [7] * 8
    assert all("walls: 7" in str(prompt) for prompt in trainer._logs["prompt"])
    assert all("reset" not in vars(room) for room in trainer.environments)


def once(_, history):
    return [("look", {"up": 200})] * ("<tool_response>" not in history)


def test_episodes_are_tasks_and_take_no_thread_each(tmp_path):
    everyone, threads = asyncio.Barrier(48), []

    async def look(up: int) -> int:
        """Look up.

        Args:
            up: A number.
        """
        await asyncio.wait_for(everyone.wait(), WAIT)
        threads.append(threading.active_count())
        return up

    settings = {"per_device_train_batch_size": 48, "num_generations": 48, "generation_kwargs": {"max_tokens": 1}}
    trainer, before = agent(tmp_path, once, tools=[look], **settings), threading.active_count()
    trainer._generate_and_score_completions([ROWS[0] | {} for _ in range(48)])
    assert len(threads) == 48
    assert max(threads) < before + 5


def test_a_turn_decodes_no_more_of_a_long_history_than_of_a_short_one():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = qwen3_5_think_chat_template
    add_response_schema(tokenizer)
    chats = [[{"role": "user", "content": "x" * length}] for length in (2_000, 20_000)]
    short, long = (tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats)
    assert len(parser_prefix(tokenizer, short)) == len(parser_prefix(tokenizer, long)) < 2_000
    parsed = tokenizer.parse_response("Hm.</think>Yes.", prefix=parser_prefix(tokenizer, long))
    assert parsed == tokenizer.parse_response("Hm.</think>Yes.", prefix=long)
    assert parsed["content"] == "Yes."
    begun_long_ago = long + [80] * 2_000
    assert parser_prefix(tokenizer, begun_long_ago) == begun_long_ago


@pytest.mark.parametrize("workers", [0, 2])
def test_tools_and_resets_see_the_callers_context_variables(tmp_path, workers):
    user, seen = ContextVar("user", default=None), []

    class Room:
        async def reset(self, **_):
            seen.append(user.get())

        async def look(self) -> None:
            """Look."""
            seen.append(user.get())

        def count(self) -> None:
            """Count."""
            seen.append(user.get())

    def calls(_, history):
        return [("look", {}), ("count", {})] * ("<tool_response>" not in history)

    trainer = agent(tmp_path, calls, environment_factory=Room, tool_workers=workers)
    user.set("me")
    trainer.train()
    assert seen == ["me"] * 3 * 8


def test_ctrl_c_cancels_async_resets(tmp_path):
    cancelled, started = [], []

    class Room:
        async def reset(self, **_):
            started.append(self)
            try:
                await asyncio.sleep(0.05)
                if self is started[0]:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.sleep(WAIT)
            except asyncio.CancelledError:
                cancelled.append(self)
                raise

    with pytest.raises(KeyboardInterrupt):
        agent(tmp_path, once, environment_factory=Room).train()
    assert len(cancelled) == 8


def test_a_row_can_ask_that_its_last_message_be_continued(tmp_path):
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One,"}]
    chats = [begun, [begun[0], begun[1] | {"prefix": True}]]
    data = {"train_dataset": Dataset.from_dict({"prompt": chats})}
    trainer = build_trainer(tmp_path, decoder="transformers", max_steps=1, trainer_options=data)
    trainer.train()
    expected = ["<s>user:Count.<end>assistant:One,<end>assistant:", "<s>user:Count.<end>assistant:One,"]
    (batch,), decode = trainer._buffered_inputs, trainer.processing_class.decode
    assert {decode(ids).replace("<pad>", "") for ids in batch["prompt_ids"]} == set(expected)
    assert [decode(one.prompt_token_ids) for one in trainer.sampler.generate(chats)] == expected
