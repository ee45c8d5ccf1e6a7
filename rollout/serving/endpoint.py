"""`Endpoint`: what `sampler.serve()` returns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Self

from rollout.batching.calls import resolved_for
from rollout.config import Sampling
from rollout.core import SamplerCore
from rollout.errors import RolloutError
from rollout.serving.chat import ChatFormat
from rollout.serving.episode import Episode
from rollout.serving.policy import ServedPolicy


def check_installed() -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ValueError("The endpoint needs FastAPI and uvicorn. Install this package's `agents` extra.")


class Endpoint:
    """Serves the policy to OpenAI clients on this machine, until it is closed. Only an open episode's key is taken."""

    def __init__(self, core: SamplerCore, sampling: Sampling, processing_class: Any = None) -> None:
        """`processing_class` takes the place of the sampler's, to render chats and to read replies."""
        check_installed()
        from rollout.serving.app import HttpServer

        if core.config.tensor_parallel_size > 1:
            raise ValueError("The endpoint cannot keep the ranks of a tensor-parallel engine in step.")
        processing_class, context = processing_class or core.processing_class, core.encoder.max_model_len
        chat_format = ChatFormat(processing_class, core.config.chat_template_kwargs, context)
        resolved_for(core.policy, chat_format.tokenizer, sampling)  # which raises now, and not in each request
        self._core, self._policy = core, ServedPolicy(core, sampling, chat_format)
        self._episodes: dict[str, Episode] = {}
        self._server: HttpServer | None = HttpServer(self._policy, self._episodes)

    @property
    def sampling(self) -> Sampling:
        """How every reply is drawn. `max_tokens` is the most for one reply."""
        return self._policy.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        self._policy.sampling = sampling

    @contextmanager
    def episode(self, stream: Sequence[int] = ()) -> Iterator[Episode]:
        """Inside, the episode's key is valid and the sampler stays awake. Calls that are open at its end are aborted.

        Its draws follow from the seed and from how many episodes and calls came before it, or else from `stream`.
        """
        core = self._core
        if not self._server:
            raise RolloutError("The endpoint is closed. Call `sampler.serve()` again.")
        if not stream:
            with core.lock:
                stream = [core.streams.take()]
        episode = Episode(f"{self._server.url}/v1", self._policy.name, stream, core.policy.spec.vocab_size)
        with core.awake():
            self._episodes[episode.api_key] = episode
            try:
                yield episode
            finally:
                self._end(episode)
                if error := episode.error:  # the agent has only seen a status of 500
                    raise RolloutError(f"The sampler failed in an episode. {type(error).__name__}: {error}") from error

    def close(self) -> None:
        """Ends the open episodes, and frees the port. Safe to call twice."""
        for episode in list(self._episodes.values()):
            self._end(episode)
        server, self._server = self._server, None
        if server:
            server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end(self, episode: Episode) -> None:
        self._episodes.pop(episode.api_key, None)
        episode.is_open = False
        for call in episode.open_calls.copy():
            call.cancel()
