"""What an agent needs of TRL's trainer: a place among the rewards, an event loop, and a parser for replies."""

import atexit
import copy
from contextlib import suppress
from typing import Any

import torch
from trl.chat_template_utils import add_response_schema
from trl.trainer.utils import shutdown_event_loop_in_daemon, start_event_loop_in_daemon


def add_reward(trainer: Any, function: Any, name: str) -> None:
    """It comes last, with a weight of 1, as an environment's does. The constructor may have been given it already."""
    if function in trainer.reward_funcs:
        trainer.reward_func_names[trainer.reward_funcs.index(function)] = name
        return
    trainer.reward_funcs = [*trainer.reward_funcs, function]  # the list is the user's
    trainer.reward_processing_classes = [*trainer.reward_processing_classes, None]
    trainer.reward_func_names.append(name)
    trainer.reward_weights = torch.cat([trainer.reward_weights, torch.ones(1)])


def event_loop(trainer: Any) -> Any:
    """Returns the loop of the async rewards, so that they and the agents can share clients. It may have to start it."""
    if not hasattr(trainer, "async_loop"):
        thread, trainer.async_loop, is_ready = start_event_loop_in_daemon(name="volley-agents")
        is_ready.wait()
        atexit.register(shutdown_event_loop_in_daemon, thread, trainer.async_loop)
    return trainer.async_loop


def with_response_parser(processing_class: Any) -> Any:
    """Returns it, or a copy with the response template that TRL has for its chat template."""
    if getattr(getattr(processing_class, "tokenizer", processing_class), "response_template", None) is None:
        with suppress(ValueError):  # TRL has none, so only a request with tools is refused
            return add_response_schema(copy.deepcopy(processing_class))
    return processing_class


def end_token(trainer: Any) -> int:
    """A completion that ends in it does not count as truncated."""
    return trainer._tokenizer.pad_token_id
