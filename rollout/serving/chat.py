"""From a request's messages to token ids, and from drawn ids to a message.

A chat that extends an earlier reply keeps that reply's ids. Tokenizing its text again could give other ids, and a
template may rewrite earlier turns, so the policy would be trained on a row of its own for each turn.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from hashlib import blake2b
from typing import Any, NamedTuple

from pydantic_core import from_json

from rollout.completion import Completion
from rollout.constraints.constraint import Constraint
from rollout.model.responses import parser_prefix
from rollout.serving.episode import Message
from rollout.serving.requests import ChatRequest, Refusal

_PLACEHOLDER = "volleyreplyendshere"
_NOT_FOR_TEMPLATES = (
    "chat_template", "conversation", "tools", "tokenize", "add_generation_prompt", "continue_final_message",
    "return_assistant_tokens_mask",
)  # fmt: skip
_NO_PARSER = (
    "The tokenizer has no `response_template`, so the policy's tool calls cannot be read. Set one, or call "
    "`trl.chat_template_utils.add_response_schema(tokenizer)`, which knows most chat templates."
)


class Chat(NamedTuple):
    request: ChatRequest
    messages: list[Message]
    prompt: list[int]
    added: list[Message]
    """The messages after the earlier reply that `prompt` continues, if there is one."""


class ChatFormat:
    def __init__(self, processing_class: Any, template_kwargs: Mapping[str, Any], max_model_len: int) -> None:
        # A tokenizer keeps one setting for truncation and padding, which an agent's own call could change meanwhile.
        self._templater = copy.deepcopy(processing_class)
        self.tokenizer = getattr(self._templater, "tokenizer", self._templater)
        self._template_kwargs, self._max_model_len = template_kwargs, max_model_len
        # A group's episodes all begin with one text.
        self._encode = lru_cache(64)(partial(self.tokenizer.encode, add_special_tokens=False, verbose=False))

    def encode(self, request: ChatRequest, replies: Mapping[bytes, Completion]) -> Chat:
        """`replies` are the episode's earlier ones, by their `digests`."""
        self._check(request)
        messages = self._messages(request)
        digests = [one + _thoughts(last) for one, last in zip(_digests(request, messages), messages, strict=True)]
        at = next((at for at in reversed(range(len(messages))) if digests[at] in replies), None)
        if at is not None:
            prompt = self._extended(request, messages, at, replies[digests[at]])
            if prompt and len(prompt) < self._max_model_len:  # a template may make it shorter, by dropping thoughts
                return Chat(request, messages, prompt, messages[at + 1 :])
        return Chat(request, messages, self._tokenize(self._render(request, messages)), [])

    def after_thoughts(self, chat: Chat, constraint: Constraint | None) -> Constraint | None:
        """Where the template opens a thought, a schema is for the answer that follows it."""
        if constraint is None or constraint.json is None or constraint.after:
            return constraint
        is_thinking = self.tokenizer.decode(chat.prompt[-16:]).rstrip().endswith("<think>")
        return replace(constraint, after="</think>") if is_thinking else constraint

    def decode(self, chat: Chat, completion: Completion, number: int, constraint: Constraint | None) -> Message:
        """Returns the episode's reply of that `number`, without any stop string."""
        request, ids = chat.request, completion.token_ids

        def text(**options: bool) -> str:
            whole = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)
            return whole.partition(completion.stop_string)[0] if completion.stop_string else whole

        parsed = self._parse(chat, text() if completion.stop_string else ids) or {}
        calls = parsed.get("tool_calls") or []
        end = "" if self.tokenizer.decode(ids[-1:], skip_special_tokens=True) else self.tokenizer.decode(ids[-1:])
        content = (parsed.get("content") or "").removesuffix(end or self.tokenizer.eos_token or "")
        thoughts = parsed.get("reasoning_content") or parsed.get("thinking") or ""
        # gpt-oss's parser leaves out a call that it cannot read.
        has_lost_call = not (calls or content) and "to=functions." in text().replace(thoughts, "", 1)
        is_only_json = constraint and constraint.json is not None and not constraint.after
        is_unwanted = not request.may_call_tools if calls else request.continues
        if not parsed or is_only_json or has_lost_call or is_unwanted:
            return {"role": "assistant", "content": text(skip_special_tokens=True)}
        reply: Message = {"role": "assistant", "content": content}
        if thoughts:
            reply["reasoning_content"] = thoughts
        for at, call in enumerate(calls if request.parallel_tool_calls else calls[:1]):
            function = call.get("function", call)
            function = {"name": function["name"], "arguments": function.get("arguments") or {}}
            # Some templates write the id, so it must repeat from run to run. Mistral's wants nine letters or digits.
            reply.setdefault("tool_calls", []).append(
                {"id": f"c{number:05}{at:03}", "type": "function", "function": function}
            )
        return reply

    def digests(self, chat: Chat, reply: Message) -> list[bytes]:
        """Of the chat that ends in `reply`, with its thoughts and without, as a client may drop them."""
        messages = chat.messages
        if chat.request.continues:
            messages, reply = messages[:-1], reply | {"content": messages[-1]["content"] + reply["content"]}
        digest = _digests(chat.request, [*messages, reply])[-1]
        return [digest + _thoughts(reply), digest]

    def _check(self, request: ChatRequest) -> None:
        if request.may_call_tools and not self._can_parse:
            raise Refusal(_NO_PARSER, "tools")
        if request.may_call_tools and request.response_format.type != "text":
            raise Refusal(
                "`response_format` would bar the policy from calling `tools`. Leave it out while tools may be called, "
                'or set `tool_choice="none"`.',
                "response_format",
            )
        if request.continues and request.messages[-1].role != "assistant":
            raise Refusal("Only a message of the assistant's can be continued.", "messages")
        if request.add_generation_prompt == request.continues:
            message = "`add_generation_prompt` must be true, unless `continue_final_message` is. Leave it out."
            raise Refusal(message, "add_generation_prompt")
        for name in request.chat_template_kwargs.keys() & _NOT_FOR_TEMPLATES:
            raise Refusal(f"`chat_template_kwargs` cannot hold `{name}`.", "chat_template_kwargs")

    def _messages(self, request: ChatRequest) -> list[Message]:
        """As chat templates expect them."""
        messages = [one.model_dump(exclude_none=True, exclude={"prefix"}) for one in request.messages]
        names: dict[str | None, str] = {}
        for message in messages:
            if not message.get("tool_calls"):
                message.pop("tool_calls", None)
            names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
            if message["role"] == "tool" and message.get("tool_call_id") in names:
                message.setdefault("name", names[message.get("tool_call_id")])
            if message["role"] == "developer" and "developer" not in str(self._templater.chat_template):
                message["role"] = "system"  # the template would drop it
        return messages

    def _extended(self, request: ChatRequest, messages: list[Message], at: int, reply: Completion) -> list[int] | None:
        """Returns the ids of `reply`, which is message `at`, and of all after it. None if the template hides where."""
        drawn = reply.prompt_token_ids + reply.token_ids
        if request.continues and at == len(messages) - 1:
            return drawn if reply.finish_reason == "length" else None
        calls = messages[at].get("tool_calls")
        before = [*messages[:at], _ending_in_placeholder(messages[at])]
        _, *tails = self._render(request, before + messages[at + 1 :]).split(_PLACEHOLDER)
        if len(tails) != 1:
            return None
        rest, last = tails[0], self.tokenizer.decode(drawn[-1:])
        has_end = reply.finish_reason == "stop" and not reply.stop_string and bool(last.strip())
        if calls:  # `rest` begins with the end of the last call, which the policy has written in its own way
            closing = self._render(request, before, opens_turn=False).rpartition(_PLACEHOLDER)[2]
            ends = [last] * has_end + [self.tokenizer.eos_token]
            if not (end := next((end for end in ends if end and end in rest[: len(closing) + len(end)]), None)):
                return None
            rest = rest[rest.index(end) :]
        if not has_end:  # it was cut short, so the template ends its turn
            return drawn + self._tokenize(rest)
        ending, found, after = rest.partition(last)
        if found and (not ending.strip() or self.tokenizer.decode(reply.token_ids).endswith(ending + last)):
            ids = self._tokenize(last + after)  # some tokenizers put a space before the start of a text
            return drawn + (ids[1:] if ids[:1] == drawn[-1:] else self._tokenize(after))
        # The template ends an earlier turn with another token, as OLMo's does. That one takes the drawn end's place.
        is_special = not self.tokenizer.decode(drawn[-1:], skip_special_tokens=True)
        return (drawn[:-1] if is_special else drawn) + self._tokenize(rest)

    def _render(self, request: ChatRequest, messages: list[Message], opens_turn: bool = True) -> str:
        if self._templater is not self.tokenizer:  # a processor's template would drop a bare string
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        options = {**self._template_kwargs, **request.chat_template_kwargs, "tools": request.tools or None}
        options["add_generation_prompt"] = opens_turn and not request.continues
        options["continue_final_message"] = opens_turn and request.continues
        try:
            return self._templater.apply_chat_template(messages, **options | {"tokenize": False})
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"The chat template refused the messages: {error}", "messages") from error

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > 8 * self._max_model_len and (least := len(text) // self._longest_token) >= self._max_model_len:
            raise overlong(self._max_model_len, least, "messages")  # tokenizing it would hold up every episode
        return self._encode(text)[:]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    @property
    def _can_parse(self) -> bool:
        return getattr(self.tokenizer, "response_template", None) is not None

    def _parse(self, chat: Chat, response: str | list[int]) -> Message | None:
        """None where the reply is to be taken as plain text, as TRL takes one with a malformed tool call."""
        if not self._can_parse:
            return None
        prefix = parser_prefix(self.tokenizer, chat.prompt)
        try:
            parsed = self.tokenizer.parse_response(response, prefix=prefix, tools=chat.request.tools or None)
            functions = [call.get("function", call) for call in parsed.get("tool_calls") or []]
            names = [function["name"] for function in functions]
            from_json(json.dumps(parsed))  # which refuses what a client could not send back, such as half a character
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None
        if not all(isinstance(function.get("arguments") or {}, dict) for function in functions):
            return None
        return parsed if all(isinstance(text, str) for text in [parsed.get("content") or "", *names]) else None


def overlong(max_model_len: int, tokens: int, param: str) -> Refusal:
    """Clients know this error by its code, or by the start of its message."""
    return Refusal(
        f"This model's maximum context length is {max_model_len} tokens, and the prompt has at least {tokens}, which "
        "leaves no room for a reply. Shorten it.",
        param,
        "context_length_exceeded",
    )


def _ending_in_placeholder(reply: Message) -> Message:
    """Returns a reply in whose rendering the placeholder is the last of the policy's own text."""
    if not reply.get("tool_calls"):
        return {"role": "assistant", "content": _PLACEHOLDER}
    *calls, last = reply["tool_calls"]
    last = last | {"function": last["function"] | {"arguments": {"text": _PLACEHOLDER}}}
    return {"role": "assistant", "content": "", "tool_calls": [*calls, last]}  # Gemma 4 writes text after its calls


def _thoughts(message: Message) -> bytes:
    """They tell two replies with the same text apart."""
    return message.get("reasoning_content", "").strip().encode()


def _digests(request: ChatRequest, messages: list[Message]) -> list[bytes]:
    """One for the chat up to each message, without the replies' thoughts and the space around their text."""
    digest, digests = blake2b(json.dumps([request.tools, request.chat_template_kwargs]).encode()), []
    for message in messages:
        essence: Any = message
        if message["role"] == "assistant":
            essence = [message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]]
        digest.update(json.dumps(essence, sort_keys=True).encode())
        digests.append(digest.digest())
    return digests
