"""Finding the prompts that leave no room for a completion, before step one."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset, IterableDataset
from tqdm.auto import tqdm
from trl.data_utils import prepare_multimodal_messages

logger = logging.getLogger(__name__)

POLICIES = ("error", "drop", "truncate")
_NAMED_ROWS = 10
_ADDED_TOKENS = 16  # more than a tokenizer puts around a text
Example = Mapping[str, Any]


def model_context(config: Any) -> int | None:
    """The most tokens in a prompt and its completion, where the model's config says so plainly."""
    text = config.get_text_config()
    stretched = (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "yarn"
    return None if stretched else getattr(text, "max_position_embeddings", None)


@dataclass
class StreamCount:
    name: str
    read: int = 0
    dropped: int = 0


class PromptLimit:
    """Measures prompts as TRL tokenizes them. One is overlong from `context` tokens on."""

    def __init__(self, args: Any, processing_class: Any, context: int, template: Mapping[str, Any]) -> None:
        """`template` has the chat template's options. Its "tools" may be a dict, by each row's `environment`."""
        self._policy = getattr(args, "overlong_prompts", "error")
        self._processor, self._tokenizer = processing_class, getattr(processing_class, "tokenizer", processing_class)
        self._template = {"add_generation_prompt": True, **template, **(args.chat_template_kwargs or {})}
        self._context, self._speaks = context, args.process_index == 0
        self._cut_to = max(context - (args.max_completion_length or context), context // 2)
        self._image_tokens: dict[tuple[Any, ...], int] = {}
        self.dropped: list[int] = []
        """The rows that `apply` has left out of a dataset."""
        self.streams: list[StreamCount] = []
        """For each stream that it drops rows of, the counts since the last report."""

    def apply(self, data: Any, name: str, locate: Callable[[int], str] = "row {}".format) -> Any:
        """`data` under the policy. A stream has no end to scan to, so its rows are handled as they arrive."""
        if isinstance(data, dict):
            return type(data)({key: self.apply(part, f"{name} {key!r}") for key, part in data.items()})
        if isinstance(data, IterableDataset):
            return self._apply_to_stream(data, name)
        if not isinstance(data, Dataset):
            return data
        lengths: dict[int, int] = {}
        kept: dict[tuple[str, ...], int] = {}
        quiet = not self._speaks
        for at, row in enumerate(tqdm(_rows(data), "Measuring prompts", len(data), False, delay=2, disable=quiet)):
            try:
                if length := self._overlong(row):
                    lengths[at] = length
                    if self._policy == "truncate":
                        texts, keep = _texts(row["prompt"]), self._characters_that_fit(row)
                        kept[texts] = min(keep, kept.get(texts, keep))
            except ValueError as error:
                raise ValueError(f"In {name}, {locate(at)}: {error}") from error
        if not lengths:
            return data

        rows = [f"{locate(at)} ({lengths[at]} tokens)" for at in list(lengths)[:_NAMED_ROWS]]
        found = (
            f"In {name}, {len(lengths)} of {len(data)} prompts leave no room for a completion in a context of "
            f"{self._context} tokens: {', '.join(rows)}{' and more' * (len(lengths) > len(rows))}."
        )
        if self._policy == "error":
            raise ValueError(f"{found} {_CURE}")
        if self._policy == "drop" and len(lengths) == len(data):
            raise ValueError(f"{found} Dropping them would leave nothing.")
        if self._speaks:
            outcome = "dropped" if self._policy == "drop" else f"cut from the start to {self._cut_to} tokens"
            logger.warning("%s They are %s.", found, outcome)
        if self._policy == "drop":
            self.dropped = list(lengths)
            return data.select([at for at in range(len(data)) if at not in lengths], keep_in_memory=True)
        return _shortened(data, kept)

    def report_streams(self) -> None:
        for count in self.streams:
            if count.dropped and self._speaks:
                logger.warning(
                    "In %s, %d of the %d prompts that were read left no room for a completion in a context of %d "
                    "tokens. They were dropped.", count.name, count.dropped, count.read, self._context,
                )  # fmt: skip
            count.read = count.dropped = 0

    def _apply_to_stream(self, data: Any, name: str) -> Any:
        def fit(row: Example) -> Example:
            if not (length := self._overlong(row)):
                return row
            if self._policy == "truncate":
                return {"prompt": _cut(row["prompt"], self._characters_that_fit(row))}
            raise ValueError(
                f"In {name}, a prompt of {length} tokens leaves no room for a completion in a context of "
                f"{self._context}. It starts {max(_texts(row['prompt']), key=len, default='')[:60]!r}. {_CURE}"
            )

        def fits(row: Example) -> bool:
            count.read += 1
            if not self._overlong(row):
                return True
            count.dropped += 1
            if self._speaks and str(count.dropped).rstrip("0") == "1":  # at each power of ten
                logger.warning(
                    "In %s, overlong prompts are being dropped: %d of %d so far.", name, count.dropped, count.read
                )
            return False

        if self._policy != "drop":
            return data.map(fit, features=data.features)
        self.streams.append(count := StreamCount(name))
        return data.filter(fits)

    def _options(self, row: Example, tokenize: bool) -> dict[str, Any]:
        tools = self._template.get("tools")
        if isinstance(tools, Mapping):
            tools = tools.get(row.get("environment"))
        return {**self._template, "tools": tools or None, "tokenize": tokenize}

    def longest(self, data: Any) -> int:
        """The most tokens in a prompt of a table, or of a dict of tables."""
        if isinstance(data, dict):
            return max(map(self.longest, data.values()), default=0)
        longest = 0
        for row in _rows(data) if isinstance(data, Dataset) else ():
            longest = max(longest, self._length_over(row, longest) if row.get("prompt") else 0)
        return longest

    def _overlong(self, row: Example) -> int:
        """The prompt's length if it is overlong, or else 0."""
        return self._length_over(row, self._context - 1) if row.get("prompt") else 0  # an environment may supply it

    def _length_over(self, row: Example, most: int) -> int:
        prompt, images = row["prompt"], []
        if isinstance(prompt, str):
            text = prompt
        else:
            try:
                if self._processor is not self._tokenizer:
                    given = row.get("images") or ([row["image"]] if row.get("image") is not None else None)
                    prompt = prepare_multimodal_messages(prompt, images=given)
                    images = [part["image"] for part in _parts(prompt) if part["type"] == "image"]
                text = self._processor.apply_chat_template(prompt, **self._options(row, tokenize=False))
            except Exception as error:  # a template is a program, and may raise anything
                raise ValueError(f"the chat template refused the prompt: {error}") from error
        # A token covers at least one byte, so most prompts need not be tokenized.
        if not images and len(text.encode()) + _ADDED_TOKENS <= most:
            return 0
        bos = self._tokenizer.bos_token
        is_bare = isinstance(prompt, str) and not (bos and text.startswith(bos))
        length = len(self._tokenizer(text, add_special_tokens=is_bare, verbose=False)["input_ids"])
        if images:
            sizes = tuple(getattr(one, "shape", None) or getattr(one, "size", None) or str(one) for one in images)
            if sizes not in self._image_tokens:
                ids = self._processor.apply_chat_template([prompt], **self._options(row, tokenize=True))[0]
                self._image_tokens[sizes] = len(ids) - length
            length += self._image_tokens[sizes]
        return length if length > most else 0

    def _characters_that_fit(self, row: Example) -> int:
        """How much of each text's end to keep. The template stays whole, and so do the shorter messages."""

        def too_long(keep: int) -> bool:
            return bool(self._length_over({**row, "prompt": _cut(row["prompt"], keep)}, self._cut_to))

        keep = bisect_left(range(1, max(map(len, _texts(row["prompt"])), default=0) + 1), True, key=too_long)
        if not keep:
            raise ValueError(
                f"the prompt cannot be cut to {self._cut_to} tokens, which its template, tools and images fill. "
                'Raise `vllm_max_model_length`, or set `overlong_prompts` to "drop".'
            )
        return keep


_CURE = 'Set `overlong_prompts` to "drop" or "truncate", or raise `vllm_max_model_length` if the model allows.'


def _rows(data: Any) -> Iterator[Example]:
    read = [name for name in ("prompt", "image", "images", "environment") if name in data.column_names]
    if data.format["type"] != "custom":  # a transform may make the prompt from any column
        if "prompt" not in read:
            return
        data = data.select_columns(read)
    for batch in data.iter(16 if {"image", "images"} & set(read) else 1000):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _shortened(data: Any, kept: Mapping[tuple[str, ...], int]) -> Any:
    def shorten(prompts: list[Any]) -> dict[str, Any]:
        return {"prompt": [_cut(one, keep) if (keep := kept.get(_texts(one))) else one for one in prompts]}

    if data.format["type"] != "custom":
        return data.map(shorten, batched=True, input_columns="prompt", features=data.features, keep_in_memory=True)
    transform = data.format["format_kwargs"]["transform"]

    def both(batch: Example) -> Example:
        batch = transform(batch)
        return {**batch, **shorten(batch["prompt"])} if "prompt" in batch else batch

    return data.with_transform(both, data.format["columns"], data.format["output_all_columns"])


def _parts(messages: Any) -> Iterator[Example]:
    for message in messages:
        content = message.get("content") or []
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts(prompt: Any) -> tuple[str, ...]:
    if isinstance(prompt, str):
        return (prompt,)
    return tuple(part["text"] for part in _parts(prompt or []) if part.get("text"))


def _cut(value: Any, keep: int) -> Any:
    """A prompt, or any piece of one, with only the last `keep` characters of each text."""
    if isinstance(value, list):
        return [_cut(item, keep) for item in value]
    if isinstance(value, Mapping):
        return {key: _cut(item, keep) if key in ("content", "text") else item for key, item in value.items()}
    return value[-keep:] if isinstance(value, str) else value
