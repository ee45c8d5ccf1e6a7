"""Rows as callers give them -> checked token ids."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from rollout.config import check_whole

Content = str | Sequence[int] | Sequence[Mapping[str, Any]]
Tokens = array  # of int32: one memcpy to copy, and its bytes are a cheap key


@dataclass(frozen=True)
class Prompt:
    """A row with settings of its own."""

    content: Content
    """Token ids, a string, or chat messages."""
    _: KW_ONLY
    max_tokens: int | None = None
    """Takes the place of `Sampling.max_tokens` for this row."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1)


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Any
    chat_template_kwargs: Mapping[str, Any]
    vocab_size: int
    max_model_len: int

    def encode_rows(self, rows: Any, max_tokens: int) -> list[tuple[Tokens, int]]:
        """Each row's token ids, and how many tokens its completion may have."""
        if isinstance(rows, str | bytes | Mapping | Prompt) or not hasattr(rows, "__iter__"):
            raise ValueError(f"`prompts` must be a list of rows, not one {type(rows).__name__}. Put it in a list.")
        encoded: list[tuple[Tokens, int]] = []
        previous = None
        for index, row in enumerate(rows):
            prompt = row if isinstance(row, Prompt) else Prompt(row)
            content = _plain(prompt.content)
            try:
                # Trainers repeat a row G times running, and comparing is far cheaper than tokenizing.
                tokens = encoded[-1][0] if encoded and content == previous else self._encode(content)
            except ValueError as error:
                raise ValueError(f"Row {index}: {error}") from error
            encoded.append((tokens, min(prompt.max_tokens or max_tokens, self.max_model_len - len(tokens))))
            previous = content
        return encoded

    def _encode(self, content: Any) -> Tokens:
        if not isinstance(content, str | list | tuple | range):
            raise ValueError(f"a row is token ids, a string or a list of chat messages, not {type(content).__name__}.")
        if isinstance(content, str):
            ids = self.tokenizer(_checked_text(content))["input_ids"]
        else:
            ids = self._encode_chat(content) if content and isinstance(content[0], Mapping) else content
        if not ids:
            raise ValueError("the prompt is empty.")
        if len(ids) >= self.max_model_len:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, which leaves no room for a completion within "
                f"max_model_len={self.max_model_len}. Shorten the prompt or raise the limit."
            )
        try:
            tokens = array("i", ids)
        except (TypeError, OverflowError) as error:
            raise ValueError(f"token ids must be whole numbers in the vocabulary ({error}).") from error
        for token in (np.asarray(tokens).min(), np.asarray(tokens).max()):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"token id {token} is outside the model's vocabulary of {self.vocab_size}.")
        return tokens

    def _encode_chat(self, messages: Sequence[Any]) -> list[int]:
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message:
                raise ValueError(f"each chat message is a dict with a 'role', not {message!r:.80}.")
            if message.get("content") is None and not message.get("tool_calls"):
                raise ValueError(f"the {message['role']} message has no 'content'.")
            parts = message["content"] if isinstance(message.get("content"), list) else []
            if any(not isinstance(part, Mapping) or part.get("type") != "text" for part in parts):
                raise ValueError("a message holds a part that is not text.")
        options = {"add_generation_prompt": not self.chat_template_kwargs.get("continue_final_message")}
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), **{**options, **self.chat_template_kwargs, "tokenize": False}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error
        # The template writes its own BOS, so the tokenizer must not add a second.
        return self.tokenizer(_checked_text(text), add_special_tokens=False)["input_ids"]


def _plain(content: Any) -> Any:
    return content.tolist() if hasattr(content, "tolist") else content


def _checked_text(text: str) -> str:
    """A lone surrogate raises a `ValueError` here, where the tokenizer would raise an obscure `TypeError`."""
    return text.encode().decode()
