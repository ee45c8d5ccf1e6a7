"""`agent_func`: each row's agent runs as a task, against the sampler's endpoint. To TRL this is a `rollout_func`."""

import inspect
import math
import time
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from trl.trainer.utils import get_callable_name, is_async_callable

from rollout.errors import RolloutError
from rollout.serving.endpoint import Endpoint, check_installed
from rollout.serving.episode import Episode, Message, Row
from trainers.compat import agents as trl
from trainers.compat.batches import Examples, copied
from trainers.generation.failures import CURE, FAILED, Failures
from trainers.generation.record import Rollout
from trainers.generation.tasks import all_of, as_tasks

AgentFunc = Callable[..., Awaitable[float | None]]
REWARD_COLUMN = "agent_reward"


def check_agent(function: Any) -> None:
    if not is_async_callable(function):
        raise ValueError("`agent_func` must be an `async def` function, which takes an episode and a row's columns.")
    try:
        inspect.signature(function).bind_partial(None)
    except TypeError as error:
        raise ValueError("`agent_func` must take the episode as its first argument.") from error
    check_installed()


def agent_reward(**columns: Any) -> list[float | None]:
    """The reward function for what the agents have returned."""
    return columns[REWARD_COLUMN]


def play_agents(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """The `rollout_func` of a trainer that has an `agent_func`."""
    return trainer._rollouts.agents.run(trainer, trainer._rollouts.current, prompts)


class _Played(NamedTuple):
    episode: Episode | None  # None if it has failed
    reward: float | None


class Agents:
    def __init__(self, trainer: Any, failures: Failures) -> None:
        """Makes the agents the trainer's `rollout_func`, and one of its rewards."""
        if trainer.rollout_func:
            raise ValueError("`agent_func` and `rollout_func` each make the rollouts. Pass only one of them.")
        function = trainer.agent_func
        self._failures, self.name = failures, get_callable_name(function)
        trainer.rollout_func = play_agents
        trl.add_reward(trainer, agent_reward, self.name)
        self._function = function
        parameters = list(inspect.signature(function).parameters.values())
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._takes = None if takes_all else {one.name for one in parameters[1:]}
        self._endpoint: Endpoint | None = None
        self._served: Any = None

    def check_trainer(self, trainer: Any, why_trl_generates: str | None) -> None:
        problems = {
            f"TRL's own code generates, because {why_trl_generates}": why_trl_generates,
            "the agent calls its own tools. Leave out `tools` and `environment_factory`": (
                trainer.tools or trainer.environment_factories
            ),
            "the ranks of one engine cannot serve different agents. Set `vllm_tensor_parallel_size=1`": (
                trainer.args.vllm_tensor_parallel_size > 1
            ),
        }
        if problem := next(filter(problems.get, problems), None):
            raise ValueError(f"`agent_func` cannot be honoured: {problem}.")

    def run(self, trainer: Any, rollout: Rollout, prompts: list[Any]) -> dict[str, Any]:
        """Plays one episode for each row. Returns them as a `rollout_func` does."""
        endpoint, stream = self._serve(trainer), trainer.sampler.take_stream()
        earlier, began = len(rollout.calls), time.perf_counter()
        rows = self._columns(rollout.inputs, prompts)
        plays = [partial(self._play, endpoint, columns, (stream, at)) for at, columns in enumerate(rows)]
        with as_tasks(plays, trl.event_loop(trainer)) as results:
            played = all_of(results)
        trainer.sampler.finish_open_requests()

        end = [trl.end_token(trainer)]
        nothing = Row(end, end, [0.0], "stop", tool_mask=[0])
        episodes = [_rows_of(episode) if episode and episode.turns else [nothing] for episode, _ in played]
        rollout.turns = [row.turns for rows in episodes for row in rows]
        rollout.merge_calls(earlier, began, [turn for turns in rollout.turns for turn in turns])
        messages: list[list[Message]] = [episode.messages if episode else [] for episode, _ in played]
        rollout.completions = list(map(_as_completion, messages, prompts))
        return {
            "prompt_ids": [[row.prompt_token_ids for row in rows] for rows in episodes],
            "completion_ids": [[row.token_ids for row in rows] for rows in episodes],
            "logprobs": [[row.logprobs for row in rows] for rows in episodes],
            "env_mask": [[row.tool_mask for row in rows] for rows in episodes],
            REWARD_COLUMN: [reward for _, reward in played],
        }

    def close(self) -> None:
        """Frees the endpoint's port, until the next rollout."""
        if self._endpoint:
            self._close()
        self._endpoint = self._served = None

    def _serve(self, trainer: Any) -> Endpoint:
        """One endpoint serves every rollout, so that a client which the agents share keeps its connections."""
        if not self._endpoint or self._served is not trainer.sampler:
            self.close()
            self._endpoint = trainer.sampler.serve(processing_class=trl.with_response_parser(trainer.processing_class))
            self._served, self._close = trainer.sampler, weakref.finalize(self, self._endpoint.close)
        self._endpoint.sampling = trainer.sampler.default_sampling
        return self._endpoint

    def _columns(self, inputs: Examples, prompts: list[Any]) -> Examples:
        if prompts != [row["prompt"] for row in inputs]:
            if inputs[0].keys() & {"image", "images"}:
                raise ValueError("`agent_func` cannot be honoured with image columns: the endpoint takes only text.")
            raise ValueError(
                "A subclass has changed the rows' prompts, so an agent could get another row's columns. "
                "Change the rows before they reach our `_generate_and_score_completions`."
            )
        taken = [name for name in inputs[0] if name != REWARD_COLUMN and (self._takes is None or name in self._takes)]
        try:
            inspect.signature(self._function).bind(None, **dict.fromkeys(taken))
        except TypeError as error:
            raise ValueError(f"`{self.name}` does not fit the data's columns, {list(inputs[0])}: {error}.") from error
        return [{name: row[name] for name in taken} for row in inputs]

    async def _play(self, endpoint: Endpoint, columns: dict[str, Any], stream: tuple[int, ...]) -> _Played:
        failures = self._failures
        for attempt in range(failures.attempts):
            try:
                with endpoint.episode((*stream, attempt)) as episode:
                    result = await failures.in_time(self._function(episode, **copied(columns)))
                return _Played(episode, self._as_reward(result))
            except Exception as error:
                if isinstance(error, RolloutError):
                    raise
                if not failures.are_tolerated:
                    error.add_note(f"It was raised in an episode of `{self.name}`. {CURE}")
                    raise
                failures.note(self.name, error)
        return _Played(None, FAILED)

    def _as_reward(self, result: Any) -> float | None:
        if result is not None and (not hasattr(result, "__float__") or not math.isfinite(result)):
            raise ValueError(f"`{self.name}` returned {result!r:.60}, not a finite number or None.")
        return None if result is None else float(result)


def _rows_of(episode: Episode) -> list[Row]:
    """TRL tells by the last row whether an episode was cut short, though a side call may have begun that row.

    So the last reply's row goes last, but only where that matters: a group shares the first row's prompt.
    """
    rows, last = episode.rows, max(episode.turns, key=lambda turn: turn.number).completion
    if rows[-1].finish_reason != last.finish_reason:
        rows.sort(key=lambda row: row.turns[-1] is last)
    return rows


def _as_completion(messages: list[Message], prompt: Any) -> Any:
    """What reward functions get: messages for a chat, and for a plain prompt the text of the last."""
    messages = messages or [{"role": "assistant", "content": ""}]
    return messages[-1]["content"] if isinstance(prompt, str) else messages
