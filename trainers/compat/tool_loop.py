"""TRL's tool loop for one row, a turn at a time, so that a task can wait where TRL's own call would block.

A turn's tools are called first. TRL's loop then runs once over their answers, with a next turn that is empty. So the
messages, the wording of errors, the encoding and the limits stay TRL's.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from trl.chat_template_utils import parse_response

from rollout.model.responses import parser_prefix


class Answer(NamedTuple):
    """What came of one tool call. `replay` returns or raises it, and is None if there is no such tool."""

    call: dict[str, Any]
    replay: Callable[[], Any] | None


class RowLoop:
    def __init__(self, trainer: Any, ours: type, columns: tuple[Any, ...], row: int, encode: Any) -> None:
        """`columns` are the arguments of TRL's loop, and `ours` is the class that hides it."""
        own: list[Any] = [column[row] if column else None for column in columns]
        self._chat, self.prompt_ids, ids, self.messages, self.logprobs, _, self._images = own
        self.completion_ids = list(ids)
        self.mask = [1] * len(self.completion_ids)
        self.calls = self.failures = 0
        self.tool_images: list[Any] = []
        self._trainer, self._ours, self._encode = trainer, ours, encode
        self._sync_tools, self._async_tools = trainer._sync_tool_dicts[row], trainer._async_tool_dicts[row]
        has_environments = trainer.environment_factories is not None
        self._tools = trainer._env_tools[trainer._batch_environments[row]] if has_environments else trainer.tools
        self._reply, self._turns_left = self.messages[0], trainer.max_tool_calling_iterations

    @property
    def wants_tools(self) -> bool:
        return bool(self._reply.get("tool_calls")) and self._turns_left > 0

    @property
    def room(self) -> int:
        """How many more tokens the completion may have."""
        return self._trainer.max_completion_length - len(self.completion_ids)

    @property
    def images(self) -> list[Any] | None:
        return [*(self._images or []), *self.tool_images] or None

    async def call_tools(self, run_sync: Callable[[Callable[[], Any]], Awaitable[Any]]) -> list[Answer]:
        """In TRL's order: the synchronous ones in turn, and then the async ones together."""
        answers, started = [], []
        for call in self._reply["tool_calls"]:
            name = call["function"]["name"] if call["type"] == "function" else None
            if name in self._sync_tools:
                answers.append(Answer(call, await run_sync(partial(_try, self._sync_tools[name], call))))
            elif name not in self._async_tools:
                answers.append(Answer(call, None))
            elif (replay := _try(self._async_tools[name], call)).func is _raise:  # it does not take these arguments
                answers.append(Answer(call, replay))
            else:
                started.append((call, replay()))
        results = await asyncio.gather(*(coroutine for _, coroutine in started), return_exceptions=True)
        for (call, _), result in zip(started, results, strict=True):
            answers.append(Answer(call, partial(_raise if isinstance(result, Exception) else _give, result)))
        return answers

    def add_results(self, answers: list[Answer]) -> bool:
        """Returns whether another turn follows. Results that would make the row too long are left out."""
        replays = iter([answer.replay for answer in answers if answer.replay])
        names = [answer.call["function"]["name"] for answer in answers if answer.replay]
        calls = [_without_arguments(call) if replay else call for call, replay in answers]
        alone = _changed(
            self._trainer,
            _sync_tool_dicts=[dict.fromkeys(names, lambda: next(replays)())],
            _async_tool_dicts=[{}],
            _get_tool_suffix_ids=self._encode,
            _generate_single_turn=lambda *_, **__: ([[]], None, None),
            max_tool_calling_iterations=1,
        )
        columns: Any = [[]], [self.prompt_ids], [self.completion_ids], [[{"role": "assistant", "tool_calls": calls}]]
        output = super(self._ours, alone)._tool_call_loop(*columns, None, None, None)  # type: ignore[arg-type]
        _, [[_, *results]], [ids], _, _, count, failures, [images] = output
        self.calls += count
        self.failures += failures
        self._turns_left -= 1
        if not results:
            return False
        self._chat += [self._reply, *results]
        self.messages += results
        self.tool_images += images
        added = ids[len(self.completion_ids) :]
        self._extend(added, [0.0] * len(added), is_drawn=False)
        return self.room > 0

    def add_turn(self, token_ids: list[int], logprobs: list[float]) -> None:
        ids, tokenizer = token_ids[: self.room], self._trainer._tokenizer
        prefix = parser_prefix(tokenizer, self.prompt_ids + self.completion_ids)
        self._reply = parse_response(tokenizer, ids, prefix=prefix, tools=self._tools)
        self.messages.append(self._reply)
        self._extend(ids, logprobs[: len(ids)], is_drawn=True)

    def _extend(self, ids: list[int], logprobs: list[float], is_drawn: bool) -> None:
        self.completion_ids += ids
        self.mask += [int(is_drawn)] * len(ids)
        if self.logprobs is not None:
            self.logprobs += logprobs


def join_loops(loops: list[RowLoop]) -> tuple[Any, ...]:
    """What TRL's loop returns for a batch."""
    return (
        [loop.mask for loop in loops],
        [loop.messages for loop in loops],
        [loop.completion_ids for loop in loops],
        None if loops[0].logprobs is None else [loop.logprobs for loop in loops],
        None,
        sum(loop.calls for loop in loops),
        sum(loop.failures for loop in loops),
        [loop.tool_images for loop in loops],
    )


def tool_result_encoder(trainer: Any, processor: Any) -> Callable[[list[Any]], list[int]]:
    """TRL renders a dummy chat with and without each result. This keeps the one without, which is half the work."""
    render, kept = processor.apply_chat_template, dict[str, Any]()

    def render_once(chat: list[Any], **options: Any) -> Any:
        if options.get("add_generation_prompt", True):
            return render(chat, **options)
        if (key := repr(chat)) not in kept:
            kept[key] = render(chat, **options)
        return kept[key]

    def encode(messages: list[Any]) -> list[int]:
        try:
            return quick._get_tool_suffix_ids(messages)
        except ValueError:  # some templates hold the date, which may have changed
            kept.clear()
            return quick._get_tool_suffix_ids(messages)

    quick = _changed(trainer, processing_class=copy.copy(processor))
    quick.processing_class.apply_chat_template = render_once
    return encode


def _changed(trainer: Any, **attributes: Any) -> Any:
    """A shallow copy."""
    changed = object.__new__(type(trainer))
    vars(changed).update(vars(trainer), **attributes)
    return changed


def _without_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": {}}}


def _try(tool: Callable[..., Any], call: dict[str, Any]) -> partial[Any]:
    try:
        return partial(_give, tool(**call["function"]["arguments"]))
    except Exception as error:
        return partial(_raise, error)


def _give(result: Any) -> Any:
    return result


def _raise(error: BaseException) -> None:
    raise error
