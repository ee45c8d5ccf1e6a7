"""`RolloutSampler`: completions from the current weights of a model that is being trained."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Self

from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling
from rollout.core import SamplerCore
from rollout.prompts import Content, Prompt
from rollout.serving.endpoint import Endpoint


class RolloutSampler:
    """Samples completions from `model`, the live policy. Its shape and weights come from that object alone."""

    def __init__(self, model: Any, processing_class: Any, config: RolloutConfig = RolloutConfig()) -> None:
        if not isinstance(config, RolloutConfig):
            raise ValueError(f"`config` must be a `RolloutConfig`, not {type(config).__name__}.")
        self._core = SamplerCore(model, processing_class, config, falls_back=True)

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._core.encoder.max_model_len

    @property
    def stats(self) -> Stats:
        """The counts and times of the last call to end."""
        return self._core.stats

    def generate(
        self, prompts: Sequence[Content | Prompt], sampling: Sampling = Sampling(), *, n: int = 1
    ) -> list[Completion]:
        """Returns `n` adjacent completions for each row, in row order. Rows may repeat, in any order.

        Collective among the ranks of a tensor-parallel engine, and wherever it has to sync.
        """
        return self._core.generate(prompts, sampling, n)

    def stream(
        self, prompts: Sequence[Content | Prompt], sampling: Sampling = Sampling(), *, n: int = 1
    ) -> Iterator[tuple[int, list[Completion]]]:
        """Yields each row's index and its `n` completions, as they end. Leaving the loop aborts the rest."""
        return self._core.stream(prompts, sampling, n)

    def submit(
        self, prompt: Content | Prompt, sampling: Sampling = Sampling(), *, n: int = 1
    ) -> Future[list[Completion]]:
        """Adds one row to whatever is being decoded. Cancelling the future of its `n` completions aborts them."""
        return self._core.submit(prompt, sampling, n)

    def serve(self, sampling: Sampling = Sampling()) -> Endpoint:
        """Starts an OpenAI-compatible endpoint on loopback, which records each episode's rows. Use it in a `with`."""
        return Endpoint(self._core, sampling)

    def sync_weights(self) -> None:
        """Makes every later completion come from the model's current weights. A sharded model needs this call.

        Open requests finish first. Collective under sharding. A sampler that is asleep stays so, and the next call
        does the work.
        """
        self._core.sync_weights()

    def awake(self) -> AbstractContextManager[None]:
        """Keeps the sampler's memory across the calls inside, such as tool turns or evaluation batches."""
        return self._core.awake()

    def state_dict(self) -> dict[str, int]:
        """Returns the position of the random streams."""
        return self._core.streams.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._core.streams.load_state_dict(state)

    def close(self) -> None:
        """Frees the sampler's memory. Open requests fail. Safe to call twice. Your process group stays alive."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
