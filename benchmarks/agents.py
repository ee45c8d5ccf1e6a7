"""Time rollouts that wait for tools or rewards, and separate requests: `python -m benchmarks.agents`."""

import argparse
import asyncio
import gc
import json
import math
import random
import tempfile
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from openai import AsyncOpenAI
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen3_chat_template

from benchmarks.common import checkpoints, either_trainer
from benchmarks.common.machine import machine
from benchmarks.common.processes import in_processes
from benchmarks.common.shapes import SHAPES, write_random_model
from benchmarks.common.workloads import GROUP_SIZE, TOOL_TOKENS, WORDS, WORKLOADS
from benchmarks.job.data import reward
from rollout import Episode, Sampling
from trainers.compat.overrides import SCORER
from trainers.replacing import replaced

ARMS = ["volley", "endpoint", "trl"]


class _Timed(Exception):
    """Ends a step once the part that is timed has."""


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="qwen2.5-1.5b", help=f"a checkpoint, or a shape for random weights: {', '.join(SHAPES)}")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for a shape")
    add("--arms", nargs="+", default=ARMS, choices=ARMS, help="`endpoint` is Volley with an OpenAI client")
    add("--tool-seconds", type=float, default=0.3, help="the median")
    add("--reward-seconds", type=float, default=0.2, help="for each group")
    add("--kv-gib", type=float, default=8, help="TRL's KV cache. Volley plans its own")
    add("--only-episodes", action="store_true", help="leave out the rewards and the separate requests")
    add("--smoke", action="store_true", help="a tiny workload in each case, to check that the benchmark runs")
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    results: dict[str, Any] = {"model": args.model, "machine": machine()}
    with tempfile.TemporaryDirectory() as folder:
        if args.model in SHAPES:
            write_random_model(args.model, args.tokenizer, folder)
        calls = [(arm, folder if args.model in SHAPES else args.model, args) for arm in args.arms]
        for seconds in in_processes(measure, calls):
            results |= {name: round(value, 3) for name, value in seconds.items()}
            print(json.dumps(results, indent=1), flush=True)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")


def measure(arm: str, model: str, args: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        seconds = episodes(arm, model, folder, args)
        if arm == "volley" and not args.only_episodes:
            seconds |= rewards_and_requests(model, folder, args)
        return seconds


def episodes(arm: str, model: str, folder: str, args: argparse.Namespace) -> dict[str, float]:
    workload = WORKLOADS[name := "smoke" if args.smoke else "turns"]
    rng, numbers, calls, rows = random.Random(0), count(), list[int](), workload.groups * GROUP_SIZE
    delays = [
        [rng.lognormvariate(math.log(args.tool_seconds), 1) for _ in range(workload.turns - 1)] for _ in range(rows)
    ]
    # They are unlike any stretch of a prompt.
    usual, last = (" ".join(random.Random(seed).choices(WORDS, k=TOOL_TOKENS)) for seed in ("tool", "last"))

    async def look_up(row: int, turn: int) -> str:
        await asyncio.sleep(delays[row][turn] * (is_timed or arm != "trl"))
        calls.append(row)
        return last if turn == workload.turns - 2 else usual

    class Environment:
        def __init__(self) -> None:
            self._number = next(numbers)

        def reset(self, **_: Any) -> None:
            self._turns = count()

        async def search(self) -> str:
            """Look something up."""
            return await look_up(self._number, next(self._turns))

    shared = AsyncOpenAI(base_url="http://127.0.0.1", api_key="none")
    tools: Any = [get_json_schema(Environment.search)]

    async def agent(episode: Episode, prompt: list[Any], number: int) -> None:
        client = shared.with_options(base_url=episode.base_url, api_key=episode.api_key)
        for turn in count():
            answer = await client.chat.completions.create(model=episode.model, messages=prompt, tools=tools)
            if not (reply := answer.choices[0].message).tool_calls:
                return
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": await look_up(number, turn)}
            prompt += [reply, result]

    tokenizer = checkpoints.load_processing_class(model, False)
    middle = array("i", tokenizer.encode(last, add_special_tokens=False)[8:-8]).tobytes()

    def parse_response(*_: Any, prefix: list[int], **__: Any) -> dict[str, Any]:
        """Random weights write no tool call, so every turn but the last is read as one."""
        call = {"type": "function", "function": {"name": "search", "arguments": {}}}
        goes_on = middle not in array("i", prefix).tobytes()
        return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if goes_on else {})

    tokenizer.chat_template, batches = qwen3_chat_template, 2 if args.smoke or arm == "trl" else 3
    budget = workload.turns * (workload.completion_tokens + 8 * TOOL_TOKENS)  # room for the template's own tokens
    parts = {"processing_class": tokenizer}
    parts |= {"agent_func": agent} if arm == "endpoint" else {"environment_factory": Environment}
    trainer = _trainer(arm, model, folder, args, name, budget, workload.completion_tokens, reward, **parts)
    with replaced(vars(tokenizer), parse_response=parse_response):
        # Volley captures a graph for each batch size as it first meets it, so its warm-ups need the delays too.
        for seed in range(batches):
            is_timed = seed == batches - 1
            batch = [row | {"number": at} for at, row in enumerate(_rows(name, seed, as_chat=True))]
            seconds = {f"episodes/{arm}": _time(trainer, "_generate", batch)}
    assert len(calls) == batches * rows * (workload.turns - 1)
    if arm == "endpoint":
        assert {len(episode.prompts) for episode in trainer._rollouts.current.episodes} == {1}  # one row, as with tools
        trainer._rollouts.clear()
    if arm == "volley":
        history = workload.batch(2, len(tokenizer)).prompts[0]
        began = time.perf_counter()
        for _ in range(workload.turns):
            history = history + trainer.sampler.generate([history])[0].token_ids + history[:TOOL_TOKENS]
        syncs = workload.turns * trainer.sampler.stats.seconds["sync"]  # outside a rollout, each call makes one
        seconds["episodes/slowest alone"] = time.perf_counter() - began - syncs + max(map(sum, delays))
    if arm != "trl":
        trainer.sampler.close()
    return seconds


def rewards_and_requests(model: str, folder: str, args: argparse.Namespace) -> dict[str, float]:
    tail, short = ("smoke", "smoke") if args.smoke else ("tail", "short")
    lengths, seconds = WORKLOADS[tail].batch(0, 100).lengths, {}

    def slow_reward(prompts: list[Any], **_: Any) -> list[float]:
        time.sleep(len(prompts) / GROUP_SIZE * args.reward_seconds * is_slow)
        return reward(prompts)

    trainer = _trainer("volley", model, folder, args, tail, max(lengths), max(lengths), slow_reward)
    trainer.vllm_generation._limits = lambda _: lengths
    cases = {"warm-up": (0, False), "instant": (0, False), "at the end": (1, False), "streamed": (1, True)}
    for seed, (case, settings) in enumerate(cases.items()):
        is_slow, trainer.args.stream_rewards = settings
        seconds[f"rewards/{case}"] = _time(trainer, "_calculate_rewards", _rows(tail, seed))
    del seconds["rewards/warm-up"]

    sampler, sampling = trainer.sampler, Sampling(max_tokens=WORKLOADS[short].completion_tokens, ignore_eos=True)
    ways: dict[str, Callable[[Any], Any]] = {
        "generate": lambda prompts: sampler.generate(prompts, sampling),
        "submit": lambda prompts: [one.result() for one in [sampler.submit(prompt, sampling) for prompt in prompts]],
    }
    with sampler.rollout(False, lambda *_: None):
        for seed, way in enumerate([*ways] * 2):  # the first of each is a warm-up
            gc.collect()
            prompts, began = WORKLOADS[short].batch(seed, len(trainer.processing_class)).prompts, time.perf_counter()
            ways[way](prompts)
            seconds[f"requests/{way}"] = time.perf_counter() - began
    sampler.close()
    return seconds


def _trainer(
    arm: str, model: str, folder: str, args: Any, name: str, budget: int, turn: int, reward: Any, **parts: Any
) -> Any:
    has_sampler = arm != "trl" or torch.cuda.is_available()
    exactly = {"max_tokens": turn, "ignore_eos": True, "stop_token_ids": []}
    settings = {
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": GROUP_SIZE,
        "gradient_accumulation_steps": WORKLOADS[name].groups,
        "max_completion_length": budget,
        "generation_kwargs": exactly if has_sampler else {"min_new_tokens": turn, "max_new_tokens": turn},
        "model_init_kwargs": {"dtype": "auto"},
    }
    if torch.cuda.is_available():
        settings |= {"use_vllm": True, "vllm_max_model_length": WORKLOADS[name].max_length + budget}
    data = Dataset.from_list(_rows(name, 0, as_chat=bool(parts))[::GROUP_SIZE])
    trainer = either_trainer.build(arm, model, data, reward, settings, args.kv_gib, folder, **parts)
    trainer.model.train()
    return trainer


def _rows(name: str, seed: int, as_chat: bool = False) -> list[dict[str, Any]]:
    rng, batch = random.Random(seed), WORKLOADS[name].batch(seed, 100)
    texts = [" ".join(rng.choices(WORDS, k=len(ids))) for ids in batch.prompts[::GROUP_SIZE]]
    prompts = [[{"role": "user", "content": text}] if as_chat else text for text in texts]
    return [{"prompt": prompt} for prompt in prompts for _ in range(GROUP_SIZE)]


def _time(trainer: Any, last: str, rows: list[dict[str, Any]]) -> float:
    """From the start of a batch until the method `last` returns. Each batch makes a sync, as in training."""

    def then_stop(method: Callable[..., Any], *args: Any) -> None:
        method(*args)
        raise _Timed

    stand_ins = {last: partial(then_stop, getattr(trainer, last)), SCORER: _no_logprobs}
    gc.collect()  # or what starting up has left would cost half a second, in whichever case it fell
    trainer._last_loaded_step, began = -1, time.perf_counter()
    with replaced(vars(trainer), **stand_ins), suppress(_Timed):
        trainer._generate_and_score_completions(rows)
    return time.perf_counter() - began


def _no_logprobs(model: Any, ids: Any, mask: Any, width: int, *_: Any, **__: Any) -> tuple[Any, ...]:
    """The old policy's pass comes before the rewards, and belongs to the update."""
    return ids.new_zeros(len(ids), width, dtype=torch.float32), None, None


if __name__ == "__main__":
    main(parse_args())
