"""The endpoint's answers, in the shapes of OpenAI's and vLLM's. A stream has the same parts as a whole answer."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from rollout.completion import Completion
from rollout.serving.episode import Message
from rollout.serving.requests import ChatRequest, GenerateRequest

Json = dict[str, Any]


def chat_answer(
    request: ChatRequest, model: str, completions: list[Completion], replies: list[Message], tokenizer: Any
) -> Json:
    spell = _by_id if request.return_tokens_as_token_ids else tokenizer.decode
    choices = []
    for index, (completion, reply) in enumerate(zip(completions, replies, strict=True)):
        has_calls = "tool_calls" in reply and completion.finish_reason == "stop"
        choice = {
            "index": index,
            "message": _for_clients(reply),
            "finish_reason": "tool_calls" if has_calls else completion.finish_reason,
            "stop_reason": completion.stop_string,
            "logprobs": _logprobs(completion, spell) if request.logprobs else None,
        }
        choices.append(choice | ({"token_ids": completion.token_ids} if request.return_token_ids else {}))
    answer = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion"} | _common(model, choices, completions)
    return answer | ({"prompt_token_ids": completions[0].prompt_token_ids} if request.return_token_ids else {})


def generate_answer(request: GenerateRequest, model: str, completions: list[Completion]) -> Json:
    choices = [
        {
            "index": index,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "logprobs": None if request.sampling_params.logprobs is None else _logprobs(completion, _by_id),
        }
        for index, completion in enumerate(completions)
    ]
    return {"request_id": uuid.uuid4().hex} | _common(model, choices, completions)


def as_events(answer: Json, includes_usage: bool) -> str:
    """Returns a whole answer as server-sent events."""
    head = {name: value for name, value in answer.items() if name not in ("choices", "usage", "prompt_token_ids")}
    if "object" in head:
        head["object"] = "chat.completion.chunk"
    chunks = [head | {"choices": [part]} for choice in answer["choices"] for part in _streamed(choice)]
    if "prompt_token_ids" in answer:
        chunks[0]["prompt_token_ids"] = answer["prompt_token_ids"]
    if includes_usage:
        chunks.append(head | {"choices": [], "usage": answer["usage"]})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def _streamed(choice: Json) -> Iterator[Json]:
    if "message" not in choice:
        yield choice
        return
    index, delta = choice["index"], dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(delta["tool_calls"])]
    drawn = {name: choice[name] for name in ("logprobs", "token_ids") if name in choice}
    yield {"index": index, "delta": {"role": delta.pop("role"), "content": ""}, "finish_reason": None}
    yield {"index": index, "delta": delta, "finish_reason": None} | drawn
    yield {"index": index, "delta": {}, "finish_reason": choice["finish_reason"], "stop_reason": choice["stop_reason"]}


def _common(model: str, choices: list[Json], completions: list[Completion]) -> Json:
    prompt, drawn = len(completions[0].prompt_token_ids), sum(len(one.token_ids) for one in completions)
    usage = {"prompt_tokens": prompt, "completion_tokens": drawn, "total_tokens": prompt + drawn}
    return {"created": int(time.time()), "model": model, "choices": choices, "usage": usage}


def _for_clients(reply: Message) -> Message:
    """They take a call's arguments as JSON text."""
    if "tool_calls" not in reply:
        return reply
    calls = []
    for call in reply["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return reply | {"content": reply["content"] or None, "tool_calls": calls}


def _logprobs(completion: Completion, spell: Callable[[int], str]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        is_whole = "\N{REPLACEMENT CHARACTER}" not in (text := spell(token))  # or it is a part of a character
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

    likeliest = completion.top_logprobs or [{}] * len(completion.token_ids)
    draws = zip(completion.token_ids, completion.logprobs, likeliest, strict=True)
    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in others.items()]}
            for token, logprob, others in draws
        ]
    }


def _by_id(token: int) -> str:
    return f"token_id:{token}"
