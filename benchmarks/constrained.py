"""Tokens a second under each constraint, for Volley and lean vLLM: `python -m benchmarks.constrained`."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from importlib.resources import files
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from benchmarks.common.machine import machine
from benchmarks.common.processes import in_processes
from benchmarks.common.shapes import SHAPES, random_model
from benchmarks.common.workloads import GROUP_SIZE, Workload

Rules = list[dict[str, Any] | None]  # one for each group
Arm = Callable[[list[list[int]], Rules, int], int]  # takes the most tokens for a row, and returns the tokens drawn
_WARM_UP_TOKENS = 16


class Setup(NamedTuple):
    model: str
    max_length: int
    rows: int
    kv_bytes: int


def record(*names: str) -> dict[str, Any]:
    properties = {name: {"type": "string"} for name in names}
    return {"json": {"type": "object", "properties": properties, "required": list(names)}}


CASES: dict[str, Callable[[int, int], dict[str, Any] | None]] = {
    "none": lambda group, repeat: None,
    "two strings": lambda group, repeat: record("name", "description"),
    "think and answer": lambda group, repeat: {"regex": r"<think>[^<]*</think><answer>\d+</answer>"},
    "maxLength 2048": lambda group, repeat: {"json": {"type": "string", "maxLength": 2048}},
    "a new schema for each group": lambda group, repeat: record(f"name_{repeat}_{group}", "description"),
}


def volley(setup: Setup) -> Arm:
    from rollout import Constraint, Prompt, RolloutConfig, RolloutSampler, Sampling

    cache = {"kv_cache_memory_bytes": setup.kv_bytes}
    config = RolloutConfig(max_model_len=setup.max_length, reserve=0, engine_kwargs=cache)  # nothing is trained here
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype="auto")
    model.to("cuda" if torch.cuda.is_available() else "cpu")  # where the decoder reads it
    sampler = RolloutSampler(model, AutoTokenizer.from_pretrained(setup.model), config)

    def call(prompts: list[list[int]], rules: Rules, tokens: int) -> int:
        rows = [
            Prompt(ids, constraint=Constraint(**rule) if rule else None)
            for ids, rule in zip(prompts, rules, strict=True)
        ]
        sampler.generate(rows, Sampling(max_tokens=tokens), n=GROUP_SIZE)
        return sampler.stats.completion_tokens

    return call


def lean(setup: Setup) -> Arm:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    llm = LLM(
        setup.model,
        max_model_len=setup.max_length,
        max_num_seqs=setup.rows,
        kv_cache_memory_bytes=setup.kv_bytes,
        gpu_memory_utilization=0.01,  # vLLM only checks that so much is free
        enable_prefix_caching=True,
        logprobs_mode="processed_logprobs",
        enforce_eager=not torch.cuda.is_available(),
    )
    options = {"n": GROUP_SIZE, "logprobs": 0, "detokenize": False, "flat_logprobs": True}

    def call(prompts: list[list[int]], rules: Rules, tokens: int) -> int:
        params = [
            SamplingParams(structured_outputs=rule and StructuredOutputsParams(**rule), max_tokens=tokens, **options)
            for rule in rules
        ]
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return sum(len(completion.token_ids) for output in outputs for completion in output.outputs)

    return call


def measure(arm: str, setup: Setup, workload: Workload, args: argparse.Namespace) -> dict[str, float]:
    """Tokens a second. Only tokens of rows that were still running count."""
    call, seeds = {"volley": volley, "lean": lean}[arm](setup), count()

    def run(name: str, tokens: int) -> tuple[int, float]:
        prompts = workload.batch(seed := next(seeds), vocab_size=250).prompts[::GROUP_SIZE]
        began = time.perf_counter()
        drawn = call(prompts, [CASES[name](group, seed) for group in range(len(prompts))], tokens)
        return drawn, time.perf_counter() - began

    for name in CASES:
        run(name, _WARM_UP_TOKENS)
    speeds = {}
    for name in CASES:
        runs: list[tuple[int, float]] = []
        while len(runs) < args.repeats and sum(seconds for _, seconds in runs) < args.seconds:
            runs.append(run(name, workload.completion_tokens))
        print(f"{name}: " + ", ".join(f"{drawn} tokens in {seconds:.3f} s" for drawn, seconds in runs), flush=True)
        speeds[name] = round(median(drawn / seconds for drawn, seconds in runs), 1)
    return speeds


def write_model(shape: str, folder: str) -> None:
    """With Mistral's tokenizer, which has 131,072 tokens."""
    random_model(shape).save_pretrained(folder)
    torch.cuda.empty_cache()
    convert_tekken_tokenizer(str(files("mistral_common") / "data/tekken_240911.json")).save_pretrained(folder)


def main(args: argparse.Namespace) -> None:
    workload, arms = Workload(192, args.tokens, groups=args.groups), ["volley"] + ["lean"] * (not args.alone)
    with tempfile.TemporaryDirectory() as folder:
        if args.model in SHAPES:
            write_model(args.model, folder)
        model = folder if args.model in SHAPES else args.model
        setup = Setup(model, workload.max_length, args.groups * GROUP_SIZE, int(args.kv_gib * 2**30))
        timed = in_processes(measure, [(arm, setup, workload, args) for arm in arms])
        speeds = dict(zip(arms, timed, strict=True))
    if args.output:
        args.output.write_text(json.dumps({"model": args.model, "machine": machine(), **speeds}, indent=1) + "\n")
    print("| Constraint | Volley, tokens/s | Share of its free speed | Lean vLLM, tokens/s | Volley is faster by |")
    print("|---|---|---|---|---|")
    for name, ours in speeds["volley"].items():
        theirs, share = speeds.get("lean", {}).get(name), ours / speeds["volley"]["none"]
        beside = f"{theirs:.0f} | {ours / theirs:.1f}x" if theirs else "|"
        print(f"| {name} | {ours:.0f} | {share:.2f} | {beside} |")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="qwen2.5-1.5b", help=f"a checkpoint, or a shape: {', '.join(SHAPES)}")
    parser.add_argument("--groups", type=int, default=16, help="of 16 rows each")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a completion")
    parser.add_argument("--repeats", type=int, default=3, help="after a warm-up")
    parser.add_argument("--seconds", type=float, default=3, help="an arm stops repeating a case that has had this long")
    parser.add_argument("--kv-gib", type=float, default=4, help="the KV cache of each arm")
    parser.add_argument("--alone", action="store_true", help="time only Volley")
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args()


if __name__ == "__main__":
    main(parse_args())
