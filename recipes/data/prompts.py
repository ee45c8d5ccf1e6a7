"""Parses a stored prompt into text or well-formed chat messages."""

import ast
import json
import re
from typing import Any

from rollout.prompts import is_unfinished

MAX_PROMPT_BYTES = 1 << 22  # about a million tokens. A tokenizer takes over 100 bytes of memory for each.
ROLES = {"system", "developer", "user", "assistant", "tool"}
_ANSWERING_ROLES = {"assistant", "model", "gpt", "bot", "chatbot", "ai"}
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
Messages = list[dict[str, Any]]


def read_prompt(prompt: Any) -> str | Messages:
    """Returns the checked prompt, or raises `ValueError`.

    The caller puts the row's location in front of the message.
    """
    if isinstance(prompt, str) and _WRITTEN_CHAT.match(prompt):
        prompt = _read_chat(prompt)
    if not (prompt.strip() if isinstance(prompt, str) else prompt) and not isinstance(prompt, int | float):
        raise ValueError("the prompt is empty.")
    if isinstance(prompt, str):
        _check_size([prompt])
        return prompt
    if not isinstance(prompt, list):
        raise ValueError(f"a prompt is text or a list of chat messages, not {prompt!r:.60}.")
    messages = [_message(message) for message in prompt]
    _check_size([text for message in messages for text in _texts(message)])
    return messages


def ends_in_answer(prompt: str | Messages) -> bool:
    """A message that asks to be continued is no answer yet."""
    if isinstance(prompt, str) or is_unfinished(prompt):
        return False
    return prompt[-1]["role"].lower() in _ANSWERING_ROLES


def without_answer(messages: Messages) -> Messages:
    """Leaves out the last reply, with the tool calls and results that led to it."""
    end = len(messages)
    while end and messages[end - 1]["role"].lower() in (*_ANSWERING_ROLES, "tool"):
        end -= 1
    if all(message["role"] in ("system", "developer") for message in messages[:end]):
        raise ValueError("the chat has the assistant's answer, but no question before it.")
    return messages[:end]


def _read_chat(text: str) -> Any:
    """Parses chat messages that a cell holds as JSON or, as pandas saves them, as a Python literal."""
    _check_size([text])
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    raise ValueError("the prompt starts like a list of chat messages, but is not valid JSON.")


def _message(message: Any) -> dict[str, Any]:
    """Spells a known role as templates expect it, and leaves out the nulls that Arrow adds for other rows' keys."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"a chat message has a 'role' and a 'content', unlike {message!r:.80}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content = [_without_nulls(part) for part in content]
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"a message's 'content' is text or a list of typed parts, not {content!r:.60}.")
    role = message["role"].strip().lower()
    return _without_nulls(message) | {"role": role if role in ROLES else message["role"], "content": content or ""}


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _texts(message: dict[str, Any]) -> list[str]:
    """Returns every text that a chat template may render from the message. Images do not count."""
    content = message["content"]
    texts = [content] if isinstance(content, str) else [str(part.get("text", "")) for part in content]
    return texts + [str(value) for key, value in message.items() if key != "content"]


def _check_size(texts: list[str]) -> None:
    size = sum(len(text.encode()) for text in texts)
    if size > MAX_PROMPT_BYTES:
        raise ValueError(f"the prompt has {size} bytes of text, over the limit of {MAX_PROMPT_BYTES}.")
