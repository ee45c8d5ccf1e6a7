"""Answering an episode's requests from the sampler, and recording each reply."""

import asyncio

from rollout.completion import Completion
from rollout.config import Sampling
from rollout.core import SamplerCore
from rollout.prompts import Prompt
from rollout.serving.chat import ChatFormat, overlong
from rollout.serving.episode import Episode, Turn
from rollout.serving.requests import ChatRequest, GenerateRequest, Refusal
from rollout.serving.responses import Json, chat_answer, generate_answer

MAX_REPLIES = 10_000  # in one episode


class ServedPolicy:
    """Its methods run on the server's event loop. A request that is cancelled leaves nothing in its episode."""

    def __init__(self, core: SamplerCore, sampling: Sampling, chat_format: ChatFormat) -> None:
        self._core, self.sampling, self._format = core, sampling, chat_format
        self.name: str = core.policy.config.name_or_path or "policy"

    def models(self) -> Json:
        card = {"id": self.name, "object": "model", "created": 0, "owned_by": "volley"}
        return {"object": "list", "data": [card | {"max_model_len": self._core.encoder.max_model_len}]}

    async def chat(self, episode: Episode, request: ChatRequest) -> Json:
        self._check_model(request.model)
        sampling = request.sampling(self.sampling, request.top_logprobs)
        try:
            constraint = request.response_format.constraint()
        except ValueError as error:
            raise Refusal(str(error), "response_format") from error
        chat = self._format.encode(request, episode.replies)
        constraint = self._format.after_thoughts(chat, constraint or sampling.constraint)
        limit = self._limit(chat.prompt, request.max_completion_tokens or request.max_tokens, "messages")
        prompt = Prompt(chat.prompt, constraint=constraint, max_tokens=limit)
        first, completions = await self._draw(episode, prompt, sampling, request.n)
        replies = []
        for number, completion in enumerate(completions, first):
            replies.append(reply := self._format.decode(chat, completion, number, constraint))
            episode.replies |= dict.fromkeys(self._format.digests(chat, reply), completion)
            episode.turns.append(Turn(number, completion, [*(chat.added if number == first else []), reply]))
        return chat_answer(request, self.name, completions, replies, self._format.tokenizer)

    async def generate(self, episode: Episode, request: GenerateRequest) -> Json:
        self._check_model(request.model)
        settings = request.sampling_params
        sampling = settings.sampling(self.sampling, settings.logprobs or 0)
        prompt = Prompt(request.token_ids, max_tokens=self._limit(request.token_ids, settings.max_tokens, "token_ids"))
        first, completions = await self._draw(episode, prompt, sampling, settings.n)
        for number, completion in enumerate(completions, first):
            text = self._format.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
            episode.turns.append(Turn(number, completion, [{"role": "assistant", "content": text}]))
        return generate_answer(request, self.name, completions)

    def _check_model(self, name: str | None) -> None:
        """A call that is meant for another model, such as a judge, must not be trained on."""
        if name is not None and name != self.name:
            message = f"The model {name!r:.80} is not served here. Pass `episode.model`, which is {self.name!r}."
            raise Refusal(message, "model", "model_not_found", 404)

    def _limit(self, prompt: list[int], asked: int | None, param: str) -> int:
        if len(prompt) >= (context := self._core.encoder.max_model_len):
            raise overlong(context, len(prompt), param)
        return min(asked or self.sampling.max_tokens, self.sampling.max_tokens)

    async def _draw(self, episode: Episode, prompt: Prompt, sampling: Sampling, n: int) -> tuple[int, list[Completion]]:
        """Also returns the first reply's number in its episode."""
        first = episode.asked
        if first + n > MAX_REPLIES:
            raise Refusal(f"This episode has reached the limit of {MAX_REPLIES} replies.", code="too_many_replies")
        try:
            future = self._core.submit(prompt, sampling, n, (*episode.stream, first))
        except ValueError as error:
            raise Refusal(str(error).removeprefix("Row 0: ")) from error
        episode.asked += n
        episode.open_calls.add(future)
        try:
            if episode.is_open:
                await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if episode.is_open:  # otherwise its end has cancelled the call
                raise
        finally:
            episode.open_calls.discard(future)
            future.cancel()
        if not episode.is_open:
            raise Refusal("The episode has ended.", code="invalid_api_key", status=401)
        return first, future.result()
