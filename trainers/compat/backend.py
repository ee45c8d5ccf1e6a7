"""Putting an object of ours where TRL keeps its vLLM backend."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from trainers.replacing import replaced


class LastToken(int):
    """A stop token, or a token that completed a stop string."""


class AnyLastToken:
    """TRL counts a completion as truncated unless its last token is in `eos_token_ids`. There, this matches them."""

    def __eq__(self, token: object) -> bool:
        return isinstance(token, LastToken | AnyLastToken)

    def __hash__(self) -> int:
        return 0


class NoEngine:
    """TRL's tool loop reads the context length here. The engine itself may be asleep or stale, so it is not given."""

    def __init__(self, max_model_len: int) -> None:
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=max_model_len))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`vllm_generation.llm.{name}` is not available. Call `trainer.sampler.generate` instead.")


def without_backend(config: Any) -> AbstractContextManager[None]:
    """Around TRL's constructor. It has no hook for its backend, so it is kept from building one."""
    return replaced(vars(config), use_vllm=False)


def install(trainer: Any, backend: Any, uses_importance_ratio: bool) -> None:
    trainer.vllm_generation, trainer.use_vllm, trainer.vllm_mode = backend, True, "colocate"
    trainer.vllm_importance_sampling_correction, trainer._last_loaded_step = uses_importance_ratio, -1


def uninstall(trainer: Any) -> None:
    """From now on TRL generates with Transformers."""
    trainer.use_vllm = False
    trainer.eos_token_ids = [token for token in trainer.eos_token_ids if isinstance(token, int)]


def note_synced(trainer: Any) -> None:
    """Keeps TRL from syncing again in this step."""
    trainer._last_loaded_step = trainer.state.global_step


def count_as_ended(trainer: Any, tokens: Iterable[int | AnyLastToken]) -> None:
    """A completion that ends in one of these is not truncated."""
    trainer.eos_token_ids = list(dict.fromkeys([*trainer.eos_token_ids, *tokens]))


def generated(prompts: list[list[int]], completions: list[Any]) -> tuple[Any, ...]:
    """Returns the sampler's completions as the backend's `generate` must."""
    token_ids = [completion.token_ids[:] for completion in completions]
    return prompts, token_ids, [list(zip(completion.logprobs)) for completion in completions], None, None
