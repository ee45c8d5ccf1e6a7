"""Tokenizes and checks the rows that callers give."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from transformers import ProcessorMixin

from rollout.config import Sampling, check_constraint, check_whole
from rollout.constraints.constraint import Constraint
from rollout.constraints.masks import GrammarCompiler
from rollout.images import ImageEncoder, Images, are_equal, digest, images_in

Content = str | Sequence[int] | Sequence[Mapping[str, Any]]
Tokens = array  # of int32: one memcpy to copy, and its bytes are a cheap key
CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
"""The chat template's options for a chat that `is_unfinished`."""


def is_unfinished(prompt: Any) -> bool:
    """Whether a chat asks that its last message be continued, by `"prefix": True` in that message."""
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(last, Mapping) and last.get("role") == "assistant" and last.get("prefix") is True


@dataclass(frozen=True)
class Prompt:
    """A row with settings of its own."""

    content: Content
    """Token ids, a string, or chat messages."""
    _: KW_ONLY
    images: Sequence[Any] | None = None
    """PIL images, paths or arrays, in the order of their places in `content`. Token ids are the processor's."""
    constraint: Constraint | None = None
    max_tokens: int | None = None
    """`constraint` and `max_tokens` each override the `Sampling` field of the same name."""

    def __post_init__(self) -> None:
        check_constraint(self.constraint)
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1)
        if self.images is not None and not isinstance(self.images, list | tuple):
            raise ValueError(f"`images` must be a list, not one {type(self.images).__name__}.")


class EncodedRow(NamedTuple):
    tokens: Tokens
    max_tokens: int
    images: Images | None = None
    constraint: Constraint | None = None


class PromptEncoder:
    def __init__(
        self, processing_class: Any, template_kwargs: Mapping[str, Any], vocab_size: int, max_model_len: int
    ) -> None:
        self.vocab_size, self.max_model_len = vocab_size, max_model_len
        self._templater, self._template_kwargs = processing_class, template_kwargs
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self.grammars = GrammarCompiler(self._tokenizer, vocab_size)
        self._images = ImageEncoder(processing_class) if hasattr(processing_class, "image_processor") else None
        absent = {None, self._tokenizer.unk_token_id}  # what a processor has for a kind that it does not take
        self._media_tokens = {
            kind: list(set(getattr(processing_class, f"{kind}_token_ids")) - absent)
            for kind in ("image", "video", "audio")
            if isinstance(processing_class, ProcessorMixin)
        }

    def encode_rows(self, rows: Any, sampling: Sampling) -> list[EncodedRow]:
        encoded = []
        previous = None
        for index, row in enumerate(rows):
            prompt = row if isinstance(row, Prompt) else Prompt(row)
            content = prompt.content.tolist() if hasattr(prompt.content, "tolist") else prompt.content
            try:
                # Trainers repeat a row G times running, and comparing is far cheaper than tokenizing.
                if not are_equal((content, prompt.images), previous):
                    tokens, shown = self._encode(content, prompt.images or ())
                if constraint := prompt.constraint or sampling.constraint:
                    if sampling.stop or sampling.stop_token_ids or sampling.ignore_eos:
                        raise ValueError(
                            "a constraint decides where it ends. Unset `stop`, `stop_token_ids` and `ignore_eos`."
                        )
                    self.grammars.compile(constraint)
            except ValueError as error:
                raise ValueError(f"Row {index}: {error}") from error
            max_tokens = min(int(prompt.max_tokens or sampling.max_tokens), self.max_model_len - len(tokens))
            encoded.append(EncodedRow(tokens, max_tokens, shown, constraint))
            previous = content, prompt.images
        return encoded

    def _encode(self, content: Any, images: Sequence[Any]) -> tuple[Tokens, Images | None]:
        if not isinstance(content, str | list | tuple | range):
            raise ValueError(f"a row is token ids, a string or a list of chat messages, not {type(content).__name__}.")
        is_chat = bool(content) and isinstance(content[0], Mapping)
        if is_chat:
            content, images = self._render(content), images or _images_of(content)
        adds_special = False
        if isinstance(content, str):
            content.encode()  # a lone surrogate raises a `ValueError` here, and an obscure error in the tokenizer
            # A chat template writes its own BOS, here or before the text came, so the tokenizer must not add a second.
            bos = self._tokenizer.bos_token
            adds_special = not is_chat and not (bos and content.startswith(bos))
        if not images:
            is_text = isinstance(content, str)
            ids = self._tokenizer(content, add_special_tokens=adds_special)["input_ids"] if is_text else content
            return self._checked(ids, has_images=False), None
        if self._images is None:
            raise ValueError("the prompt has images, so the sampler needs the model's processor, not a tokenizer.")
        images = [self._images.pixels_of(image) for image in images]
        if isinstance(content, str):
            ids, placeholders = self._images.encode_text(content, images, add_special_tokens=adds_special)
        else:
            ids, placeholders = content, self._images.collapse(list(content), images)
        return self._checked(ids, has_images=True), Images(tuple(images), digest(images), placeholders)

    def _checked(self, ids: Any, has_images: bool) -> Tokens:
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
        self._check_media(np.asarray(tokens), has_images)
        return tokens

    def _check_media(self, tokens: np.ndarray, has_images: bool) -> None:
        """Refuses media tokens that come without their media. Rows with different media would look like one prompt."""
        for kind, ids in self._media_tokens.items():
            found = np.isin(tokens, ids)
            if kind != "image" and found.any():
                raise ValueError(f"the prompt holds {kind} tokens, and the sampler takes only text and images.")
            if not has_images and (found[1:] & found[:-1]).any():  # a lone one may be text that mentions it
                raise ValueError("the prompt holds the tokens of an image, but not the image. Pass it as `images`.")

    def _render(self, messages: Sequence[Any]) -> str:
        kinds = ("text", "image") if self._images else ("text",)
        checked = []
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message:
                raise ValueError(f"each chat message is a dict with a 'role', not {message!r:.80}.")
            content = message.get("content")
            if content is None and not message.get("tool_calls"):
                raise ValueError(f"the {message['role']} message has no 'content'.")
            for part in content if isinstance(content, list) else ():
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                if kind not in kinds:
                    raise ValueError(f"a message holds a part that is not {' or '.join(kinds)}, but {kind!r}.")
            in_parts = self._images and isinstance(content, str)  # a processor's template would drop a bare string
            checked.append({**message, "content": [{"type": "text", "text": content}]} if in_parts else message)
        options = {"add_generation_prompt": not self._template_kwargs.get("continue_final_message")}
        options |= {**self._template_kwargs, **(CONTINUING if is_unfinished(messages) else {}), "tokenize": False}
        try:
            return self._templater.apply_chat_template(checked, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error


def _images_of(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    if any(part["type"] == "image" and part.get("image") is None for part in parts):
        raise ValueError("an image part has no 'image'. Put the image there, or pass it as `images`.")
    return images_in(messages)
