"""Time the resident decoder's start and one step, for each form of the weights: `python -m benchmarks.decoding`."""

import argparse
import gc
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.common import shapes
from benchmarks.job import script
from benchmarks.job.clock import now
from benchmarks.job.jobs import Job
from rollout import RolloutConfig, RolloutSampler, Sampling

_GROUP, _PROMPT_TOKENS = 8, 128
_BASES = {"bf16": "none", "NF4": "nf4-double", "FP8": "none"}  # as loaded. The sampler quantises to FP8.


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", choices=shapes.SHAPES, metavar="SHAPE", help=", ".join(shapes.SHAPES))
    add("--rows", nargs="+", type=int, default=[8, 32], help=f"multiples of {_GROUP}, by default 8 and 32")
    add("--bases", nargs="+", default=["bf16", "NF4"], choices=_BASES)
    add("--kv-cache-dtype", default="auto", choices=["auto", "fp8"])
    add("--ranks", nargs="*", type=int, default=[16, 64], help="of the adapters, by default 16 and 64")
    add("--tokens", type=int, default=128, help="the steps in one timing")
    add("--repeats", type=int, default=3)
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args(argv)


def forms(shape: str, bases: list[str], ranks: list[int], tokenizer_name: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields each form's name, the model in it, and the tokenizer. A merged adapter costs what bf16 does."""
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_without_weights(shape, tokenizer_name, folder)
        for name in bases:
            job = Job(model=shape, quantization=_BASES[name], prompt_tokens=0, tokens=0, gib=0, kv_gib=0)
            model, tokenizer = script.load(job, folder)
            yield name, model, tokenizer
            for rank in ranks:
                adapted = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
                yield f"{name}, LoRA {rank}", adapted, tokenizer
                adapted.unload()


def step_milliseconds(sampler: RolloutSampler, rows: int, tokens: int, repeats: int) -> float:
    """A short call is subtracted from a long one, which leaves out the prefill."""
    prompts = [list(range(group + 5, group + 5 + _PROMPT_TOKENS)) for group in range(rows // _GROUP)]

    def seconds(length: int) -> float:
        sampler.generate(prompts, Sampling(max_tokens=length, ignore_eos=True), n=_GROUP)
        return sampler.stats.seconds["decode"]

    seconds(2)  # which captures the graph
    return median(seconds(2 + tokens) - seconds(2) for _ in range(repeats)) / tokens * 1000


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args, starts, steps = parse_args(argv), list[dict[str, Any]](), list[dict[str, Any]]()
    results = {"machine": torch.cuda.get_device_name() if script.ON_GPU else "CPU", "starts": starts, "steps": steps}
    results["kv_cache_dtype"] = args.kv_cache_dtype
    length = _PROMPT_TOKENS + args.tokens + 2
    for shape in args.models:
        for form, model, tokenizer in forms(shape, args.bases, args.ranks, args.tokenizer):
            cache = {"kv_cache_memory_bytes": max(args.rows) * (length + 128) * 300_000}
            config = RolloutConfig(
                decoder="resident",
                speculation=False,
                quantization="fp8" if form.startswith("FP8") else None,
                kv_cache_dtype=args.kv_cache_dtype,
                max_model_len=length,
                engine_kwargs=cache,
            )
            began = now()
            with RolloutSampler(model, tokenizer, config) as sampler:
                sampler.generate([[5] * _PROMPT_TOKENS], Sampling(max_tokens=2), n=_GROUP)
                starts.append({"model": shape, "weights": form, "seconds": round(now() - began, 1)})
                print(f"{shape}, {form}: {starts[-1]['seconds']} s to the first rollout", flush=True)
                for rows in args.rows:
                    milliseconds = round(step_milliseconds(sampler, rows, args.tokens, args.repeats), 3)
                    steps.append({"model": shape, "weights": form, "rows": rows, "milliseconds": milliseconds})
                    print(f"{shape}, {form}, {rows} rows: {milliseconds:.2f} ms", flush=True)
            if args.output:
                args.output.write_text(json.dumps(results, indent=1) + "\n")
            gc.collect()
    return results


if __name__ == "__main__":
    main()
