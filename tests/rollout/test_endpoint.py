"""`sampler.serve()`, through the real OpenAI client."""

import asyncio
import json
import re
import socket
import time
from concurrent.futures import Future
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import torch
from trl import chat_template_utils as templates

from rollout import Completion, RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.serving import app, policy
from tests.helpers.models import END_OF_TURN, gaps, tiny_model, tiny_tokenizer
from trainers import PackedScorer

HELLO = [{"role": "user", "content": "hello"}]
ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]
SHARED = openai.OpenAI(api_key="none", base_url="http://127.0.0.1", max_retries=0)


def start(tokenizer, context=256):
    model = tiny_model(max_position_embeddings=context)
    return RolloutSampler(model, tokenizer, RolloutConfig(decoder="transformers"))


@pytest.fixture(scope="module")
def sampler():
    with start(tiny_tokenizer()) as sampler:
        yield sampler


@pytest.fixture(scope="module")
def endpoint(sampler):
    with sampler.serve(Sampling(max_tokens=6, top_k=50)) as endpoint:
        yield endpoint


@pytest.fixture
def episode(endpoint):
    with endpoint.episode() as episode:
        yield episode


def client(episode):
    return SHARED.with_options(base_url=episode.base_url, api_key=episode.api_key)


def ask(episode, messages=HELLO, **options):
    return client(episode).chat.completions.create(**{"model": episode.model, "messages": messages} | options)


def post(episode, path, **options):
    headers = {"Authorization": f"Bearer {episode.api_key}"}
    return httpx.post(episode.base_url.removesuffix("/v1") + path, headers=headers, verify=False, **options)


def write(monkeypatch, sampler, *texts, finish_reason="stop"):
    """The next replies are these, as a tiny model writes no tool call."""
    tokenizer, left = sampler._core.processing_class, iter(texts)

    def submit(prompt, *_):
        ids = tokenizer.encode(next(left), add_special_tokens=False)
        (future := Future()).set_result([Completion(list(prompt.content), ids, [-1.0] * len(ids), finish_reason)])
        return future

    monkeypatch.setattr(sampler._core, "submit", submit)


def test_a_chat_that_goes_on_keeps_the_drawn_ids_and_another_starts_a_row(sampler, episode):
    messages, answers = list(HELLO), []
    for _ in range(3):
        answers.append(ask(episode, messages, extra_body={"return_token_ids": True}))
        messages += [answers[-1].choices[0].message, {"role": "user", "content": [{"type": "text", "text": "more"}]}]
    answers.append(ask(episode, [*HELLO, {"role": "assistant", "content": "a summary"}, messages[-1]], n=2))
    drawn, tokenizer = [answer.choices[0].token_ids for answer in answers[:3]], tiny_tokenizer()
    assert any(tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids for ids in drawn[:2])

    rows = episode.rows
    between = tokenizer.encode("<end>user:more<end>assistant:", add_special_tokens=False)
    assert rows[0].prompt_token_ids == answers[0].prompt_token_ids
    assert rows[0].token_ids == drawn[0] + between + drawn[1] + between + drawn[2]
    assert [sum(row.tool_mask) for row in rows] == [18, 6, 6]
    assert answers[-1].usage.completion_tokens == 12
    assert [message["role"][0] for message in episode.messages] == list("auauaaa")
    scorer, masks = PackedScorer(sampler._core.policy.module), [row.tool_mask for row in rows]
    with torch.no_grad():
        for scored in scorer.passes(rows, tool_masks=masks):
            for row, logprobs in zip(scored.rows, scored.logprobs.tolist(), strict=True):
                assert logprobs[: len(masks[row])] == pytest.approx(rows[row].logprobs, abs=1e-4)


def test_a_stream_logprobs_and_a_schema(sampler, episode):
    options = {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 4, "temperature": 1, "user": "me"}
    with client(episode).chat.completions.stream(
        model=episode.model, messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        stream.until_done()
    whole, (row,) = stream.current_completion_snapshot, episode.rows
    choice = whole.choices[0]
    assert (choice.message.content, choice.finish_reason, whole.usage.completion_tokens) == (row.text, "length", 4)
    assert [one.logprob for one in choice.logprobs.content] == row.logprobs
    assert {len(one.top_logprobs) for one in choice.logprobs.content} == {2}

    schema = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": [1, 2]}}}
    assert json.loads(ask(episode, response_format=schema).choices[0].message.content) in (1, 2)
    assert gaps(sampler._core.policy.module, episode.rows).max() < 1e-4


def test_a_stop_string_is_drawn_but_not_shown_and_a_message_can_be_continued(episode):
    stops = [chr(code) for code in range(60, 124)]
    for choice in ask(episode, stop=stops, n=8).choices:
        assert not set(choice.message.content) & set(stops)
    assert any(row.text[-1] in stops and row.finish_reason == "stop" for row in episode.rows)
    begun = {"role": "assistant", "content": "It is"}
    ask(episode, [*HELLO, begun | {"prefix": True}])
    ask(episode, [*HELLO, begun], extra_body={"continue_final_message": True, "add_generation_prompt": False})
    prompts = {tiny_tokenizer().decode(row.prompt_token_ids) for row in episode.rows[-2:]}
    assert prompts == {"<s>user:hello<end>assistant:It is"}


def test_token_ids_in_and_out_as_vllm_has_them(episode):
    def generate(ids, **more):
        body = {"token_ids": ids, "sampling_params": {"logprobs": 1, "max_tokens": 3, "top_k": 50}}
        return post(episode, "/inference/v1/generate", json=body | more)

    first = generate([5, 6]).json()["choices"][0]
    assert [one["token"] for one in first["logprobs"]["content"]] == [f"token_id:{id}" for id in first["token_ids"]]
    events = generate([5, 6, *first["token_ids"], 7], stream=True).text.split("data: ")
    (row,) = episode.rows
    assert row.token_ids == [*first["token_ids"], 7, *json.loads(events[1])["choices"][0]["token_ids"]]
    assert events[2] == "[DONE]\n\n"
    assert "outside the model's vocabulary" in generate([999]).json()["error"]["message"]
    assert [(card.id, card.max_model_len) for card in client(episode).models.list()] == [(episode.model, 256)]


@pytest.mark.parametrize(
    ("options", "param", "code"),
    [
        ({"temperature": 0}, "temperature", "unsupported_value"),
        ({"top_p": 0.5}, "top_p", "unsupported_value"),
        ({"extra_body": {"top_k": -1}}, "top_k", "unsupported_value"),
        ({"frequency_penalty": 1}, "frequency_penalty", "unsupported_value"),
        ({"logit_bias": {"7": 5}}, "logit_bias", "unsupported_value"),
        ({"seed": 1}, "seed", "unsupported_parameter"),
        ({"extra_body": {"min_tokens": 3}}, "min_tokens", "unsupported_parameter"),
        ({"tool_choice": "required"}, "tool_choice", None),
        ({"tools": TOOLS}, "tools", None),
        ({"n": 129}, "n", None),
        ({"extra_body": {"stop_token_ids": [-1]}}, "stop_token_ids.0", None),
        ({"model": "a-judge"}, "model", "model_not_found"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "chat_template_kwargs", None),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}}, "response_format", None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content", None),
        ({"messages": [{"role": "user", "content": "x" * 250}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 5_000_000}]}, "messages", "context_length_exceeded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name_in_openais_shape(episode, options, param, code):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as raised:
        ask(episode, **options)
    assert (raised.value.param, raised.value.code) == (param, code)
    assert not episode.rows


def test_bodies_routes_and_replies_have_limits(episode, monkeypatch):
    for body, status in [
        (b" " * (app.MAX_BODY_BYTES + 1), 413),
        (b"[" * 100_000, 400),
        (b'"\\ud800"', 400),
        (b"", 400),
    ]:
        answer = post(episode, "/v1/chat/completions", content=body)
        assert (answer.status_code, answer.json()["error"]["type"]) == (status, "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client(episode).responses.create(model=episode.model, input="hello")
    monkeypatch.setattr(policy, "MAX_REPLIES", 1)
    with pytest.raises(openai.BadRequestError, match="limit of 1 replies"):
        ask(episode, n=2)


def test_a_key_ends_with_its_episode_the_port_with_the_endpoint_and_a_seed_repeats(sampler):
    drawn, state = [], sampler.state_dict()
    for order in (1, -1):
        sampler.load_state_dict(state)
        with sampler.serve(Sampling(max_tokens=4)) as endpoint:
            with endpoint.episode() as one, endpoint.episode() as other:
                for episode in (one, other)[::order]:
                    ask(episode)
            with pytest.raises(openai.AuthenticationError):
                ask(one)
        drawn.append([episode.rows[0].token_ids for episode in (one, other)])
    assert drawn[0] == drawn[1] != drawn[0][::-1]
    assert one.api_key != other.api_key
    address = urlsplit(one.base_url)
    assert address.hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))


def test_a_reply_that_nobody_waits_for_is_aborted_and_not_recorded(sampler, endpoint, monkeypatch):
    calls = []
    monkeypatch.setattr(sampler._core, "submit", lambda *_: calls.append(Future()) or calls[-1])

    def until(is_met):
        deadline = time.monotonic() + 30
        while not is_met():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    async def leave_open():
        with endpoint.episode() as episode:
            with pytest.raises(openai.APITimeoutError):
                ask(episode, timeout=0.3)
            until(lambda: calls and calls[0].cancelled())
            waiting = asyncio.create_task(asyncio.to_thread(ask, episode))
            await asyncio.to_thread(until, lambda: len(calls) == 2)
        with pytest.raises(openai.AuthenticationError, match="has ended"):
            await waiting
        return episode

    assert not asyncio.run(leave_open()).rows
    assert calls[1].cancelled()


def test_the_samplers_failure_is_raised_though_the_agent_catches_it(sampler, endpoint):
    weight = sampler._core.policy.module.model.norm.weight.data
    before = weight.clone()
    weight.fill_(torch.nan)
    try:
        with pytest.raises(RolloutError, match="NaN"), endpoint.episode() as one, pytest.raises(openai.APIError):
            ask(one)
    finally:
        weight.copy_(before)


QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
CALLS = {
    "qwen2_5": (QWEN_CALL, "<|im_end|>"),
    "qwen3": (f"<think>\nHm.\n</think>\n\n{QWEN_CALL}", "<|im_end|>"),
    "qwen3_5_nothink": (
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        "<|im_end|>",
    ),
    "llama3_1": ('{"name": "add", "parameters": {"a": 1}}', "<|eot_id|>"),
}


@pytest.mark.parametrize("name", CALLS)
def test_tool_calls_are_parsed_and_their_results_follow_as_the_template_writes_them(name, monkeypatch):
    (call, end), tokenizer = CALLS[name], tiny_tokenizer()
    tokenizer.chat_template = getattr(templates, f"{name}_chat_template")
    tokenizer.add_special_tokens({"eos_token": end})
    model = tiny_model(vocab_size=264, max_position_embeddings=4096)
    sampler = RolloutSampler(model, templates.add_response_schema(tokenizer), RolloutConfig(decoder="transformers"))
    write(monkeypatch, sampler, call + end, "Two." + end, "Bye." + end)
    with sampler, sampler.serve() as endpoint, endpoint.episode() as episode:
        with client(episode).chat.completions.stream(model=episode.model, messages=HELLO, tools=TOOLS) as stream:
            choice = stream.get_final_completion().choices[0]
        (made,) = choice.message.tool_calls
        assert (choice.finish_reason, made.function.name, made.function.arguments) == ("tool_calls", "add", '{"a": 1}')
        messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": made.id, "content": "2"}]
        messages.append(ask(episode, messages, tools=TOOLS).choices[0].message)
        assert messages[-1].content == "Two."
        ask(episode, [*messages, {"role": "user", "content": "Thanks."}], tools=TOOLS)

    def opening(chat):
        return tokenizer.apply_chat_template(chat, tools=TOOLS, add_generation_prompt=True, tokenize=False)

    (row,), chat = episode.rows, HELLO + episode.messages
    after_call, after_answer = (end.join(opening(chat[:count]).split(end)[-2:]) for count in (3, 5))
    assert tokenizer.decode(row.prompt_token_ids) == opening(HELLO)
    assert tokenizer.decode(row.token_ids) == f"{call}{end}{after_call}Two.{end}{after_answer}Bye.{end}"


def prompts_after(monkeypatch, template, ends, *texts):
    """For an episode that begins with each text: its next prompt, or the reply if that is no tool call."""
    tokenizer, found = tiny_tokenizer(), []
    tokenizer.chat_template = getattr(templates, f"{template}_chat_template")
    tokenizer.add_special_tokens({"extra_special_tokens": ends, "eos_token": ends[-1]})
    model = tiny_model(vocab_size=272, max_position_embeddings=4096)
    sampler = RolloutSampler(model, templates.add_response_schema(tokenizer), RolloutConfig(decoder="transformers"))
    with sampler, sampler.serve() as endpoint:
        for text in texts:
            write(monkeypatch, sampler, text, text)
            with endpoint.episode() as episode:
                reply = ask(episode, tools=TOOLS).choices[0].message
                if not reply.tool_calls:
                    found.append(reply)
                    continue
                chat = [*HELLO, reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "RESULT"}]
                answer = ask(episode, chat, tools=TOOLS, extra_body={"return_token_ids": True})
                found.append(tokenizer.decode(answer.prompt_token_ids))
    return found


def test_text_before_a_call_stays_there_though_the_template_writes_it_after(monkeypatch):
    call, ends = "<|tool_call>call:add{a:1}<tool_call|>", ["<|tool_response>", "<turn|>"]
    words = "I will now use the calculator to work out this sum, as you asked me to do."
    texts = call + ends[0], words + call + ends[0], "Adding." + call + ends[1]
    bare, with_words, wrongly_ended = prompts_after(monkeypatch, "gemma4", ends, *texts)
    assert with_words == bare.replace(call, words + call)
    assert (bare.count("RESULT"), wrongly_ended.count("RESULT"), wrongly_ended.count("Adding.")) == (1, 1, 1)


def test_a_call_that_the_parser_leaves_out_is_text(monkeypatch):
    ends = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>", "<|return|>"]
    thought = "<|channel|>analysis<|message|>Try to=functions.add.<|end|>"
    call = '<|start|>assistant<|channel|>commentary to=functions.add<|message|>{"a":1}<|call|>'
    lost, only_thought = prompts_after(monkeypatch, "gptoss", ends, thought + call, thought)
    assert lost.content.endswith('to=functions.add{"a":1}')
    assert (only_thought.content, only_thought.reasoning_content) == ("", "Try to=functions.add.")


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_schema_is_for_the_answer_and_bars_neither_a_thought_nor_a_call(monkeypatch, opening):
    tokenizer, asked = tiny_tokenizer(), []
    tokenizer.chat_template = templates.qwen3_chat_template
    templates.add_response_schema(tokenizer).chat_template += "{% if add_generation_prompt %}" + opening + "{% endif %}"
    with start(tokenizer, 2048) as other, other.serve() as endpoint, endpoint.episode() as own:
        write(monkeypatch, other, "Hm.\n</think>\n\n" * bool(opening) + '{"a": 1}')
        submit, as_json = other._core.submit, {"response_format": {"type": "json_object"}}
        monkeypatch.setattr(other._core, "submit", lambda prompt, *_: asked.append(prompt) or submit(prompt))
        assert ask(own, **as_json).choices[0].message.content == '{"a": 1}'
        with pytest.raises(openai.BadRequestError, match="would bar the policy from calling"):
            ask(own, tools=TOOLS, **as_json)
    assert [prompt.constraint.after for prompt in asked] == ["</think>" if opening else None]


def test_any_token_that_ends_a_reply_is_not_shown(monkeypatch):
    (reply,) = prompts_after(monkeypatch, "qwen3", ["<|endoftext|>", "<|im_end|>"], "Two.<|endoftext|>")
    assert reply.content == "Two."


def test_a_part_of_a_character_has_no_wrong_bytes(sampler, episode, monkeypatch):
    write(monkeypatch, sampler, "aé")
    assert [one.bytes for one in ask(episode, logprobs=True).choices[0].logprobs.content] == [[97], None, None]


def test_a_turns_end_is_written_once(sampler, episode, monkeypatch):
    write(monkeypatch, sampler, "a<end>", "b<end>")
    ask(episode, [*HELLO, ask(episode).choices[0].message, *HELLO])
    assert episode.rows[0].token_ids.count(END_OF_TURN) == 3


@pytest.mark.parametrize(
    ("name", "end", "rows"),
    [("olmo3_instruct", ["</s>"], 2), ("cohere2", ["<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"], 1)],
)
def test_an_earlier_turn_ends_as_the_template_ends_it(name, end, rows, monkeypatch):
    """OLMo's ends a chat's last turn with another token, and Cohere's ends each with two."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = getattr(templates, f"{name}_chat_template")
    tokenizer.add_special_tokens({"extra_special_tokens": end})
    model = tiny_model(vocab_size=264, max_position_embeddings=4096)
    sampler = RolloutSampler(model, tokenizer, RolloutConfig(decoder="transformers"))
    write(monkeypatch, sampler, *["Two." + "".join(end)] * 2)
    with sampler, sampler.serve() as endpoint, endpoint.episode() as episode:
        chat = [*HELLO, ask(episode).choices[0].message.to_dict(), *HELLO]
        prompt = ask(episode, chat, extra_body={"return_token_ids": True}).prompt_token_ids
    assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert [sum(row.tool_mask) for row in episode.rows] == [2 * (4 + len(end)) // rows] * rows


def test_replies_that_differ_only_in_their_thoughts_are_told_apart(monkeypatch):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = templates.qwen3_chat_template
    with start(templates.add_response_schema(tokenizer), 2048) as other, other.serve() as endpoint:
        write(monkeypatch, other, *(f"<think>\nIdea {number}\n</think>\n\nTwo." for number in range(5)))
        with endpoint.episode() as own:
            first, _ = (ask(own).choices[0].message.to_dict() for _ in range(2))
            for thoughts in ("Idea 0", None, "A summary"):
                ask(own, [*HELLO, first | {"reasoning_content": thoughts}, *HELLO])
    ideas = [re.findall(r"Idea (\d)", tokenizer.decode(row.prompt_token_ids + row.token_ids)) for row in own.rows]
    assert ideas == [["0", "2"], ["1", "3"], ["4"]]


@pytest.mark.parametrize(
    "arguments", ['{"a', '{"a": "\\ud800"}', "[" * 300 + "]" * 300, "[1, 2]", '"1 + 2"'], ids=lambda text: text[:8]
)
def test_a_malformed_call_is_text(monkeypatch, arguments):
    tokenizer, broken = tiny_tokenizer(), QWEN_CALL.replace('{"a": 1}', arguments)
    tokenizer.chat_template = templates.qwen3_chat_template
    with start(templates.add_response_schema(tokenizer), 2048) as other, other.serve() as endpoint:
        write(monkeypatch, other, broken)
        with endpoint.episode() as own:
            message = ask(own, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == (broken, None)
