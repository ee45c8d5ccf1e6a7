"""Time variants of a training step, one process after another: `python -m benchmarks.step --model qwen2.5-1.5b`.

To compare trainers on an ordinary script, use `benchmarks.job`.
"""

import argparse
import gc
import json
import logging
import random
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import checkpoints, step_runs
from benchmarks.common.shapes import SHAPES, write_random_model
from benchmarks.common.workloads import GROUP_SIZE, WORDS, WORKLOADS, warm_up_lengths
from benchmarks.rollout import machine
from benchmarks.step_report import Steps, table

_KEPT = (
    "seconds", "peak", "resting", "step/", "staleness/", "sampling/sampling_logp_difference/mean",
    "rollout/logprob_gap", "rollout/prefill_tokens", "rollout/tokens_per_step",
)  # fmt: skip
_WORKLOADS = ("short", "long", "document", "tail", "reasoning", "image", "smoke", "smoke-tail", "smoke-image")
_VOLLEY_VARIANTS: dict[str, dict[str, Any]] = {  # with settings that TRL lacks
    "staleness": {"max_staleness": 3},
    "no-drafts": {"speculation": False},
    "recorded-drafts": {},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "fp8-staleness": {"quantization": "fp8", "kv_cache_dtype": "fp8", "max_staleness": 3},
}
_VARIANTS = ("float32", "micro-batch-4", "dropout", *_VOLLEY_VARIANTS)
_BEST = {"trl-best": "sdpa", "trl-flex": "flex_attention", "trl-flash": "flash_attention_2"}


class Job(NamedTuple):
    """One trainer goes through some workloads, a few steps of each."""

    arm: str
    workloads: list[str]
    micro_batch: int
    variant: str = ""


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="qwen2.5-1.5b", help=f"a checkpoint, or a shape for random weights: {', '.join(SHAPES)}")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for a shape")
    add("--workloads", nargs="+", default=["short", "long"], choices=_WORKLOADS)
    add("--arms", nargs="+", default=["volley", "trl"], choices=["volley", "loop", "trl", *_BEST],
        help="`loop` is `recipes/loop.py`, with no trainer. "
             "The last three are TRL without gradient checkpointing, each with another attention")  # fmt: skip
    add("--micro-batches", nargs="+", type=int, default=[16])
    add("--variants", nargs="+", default=[], choices=_VARIANTS,
        help="of the first workload. Dropout is LoRA's, at 0.05. Staleness is `max_staleness=3`. With random "
             "weights no draft is right, unless recorded hits are replayed")  # fmt: skip
    add("--steps", type=int, default=3, help="timed steps of each workload, after a warm-up step")
    add("--trl-steps", type=int, help="if TRL is to take another number")
    add("--stale-steps", type=int, default=3, help="under staleness, where about every third rollout is long")
    add("--half-flat", action="store_true", help="also time Volley with equal rewards in half of the groups")
    add("--lora", type=int, default=0, help="the rank of a LoRA on every linear layer")
    add("--kv-gib", type=float, default=6, help="TRL's KV cache. Volley plans its own")
    add("--memory-budget", default="auto", help="Volley's `memory_budget`, such as 76GiB")
    add("--best-tokens", type=int, default=16384, help="the most in a micro-batch of TRL's without checkpointing")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if len({(WORKLOADS[name].max_completion, WORKLOADS[name].image_tokens) for name in args.workloads}) > 1:
        parser.error("the workloads of one run must have completions of one length, and images in all or none")
    if "loop" in args.arms and (args.lora or WORKLOADS[args.workloads[0]].image_tokens):
        parser.error("the loop trains all weights, on text")
    return args


def main(args: argparse.Namespace) -> None:
    jobs = [job for arm in args.arms for job in jobs_of(arm, args)]
    results: dict[str, Any] = {"model": args.model, "lora": args.lora, "machine": machine(), "cases": {}}
    with tempfile.TemporaryDirectory() as folder:
        if args.model in SHAPES:
            write_random_model(args.model, args.tokenizer, folder)
        model = folder if args.model in SHAPES else args.model
        calls = [
            (package, model, [job for job in jobs if job.arm.startswith(package)], args)
            for package in ("volley", "loop", "trl")
        ]
        for timed, notes in step_runs.in_processes(measure_all, [call for call in calls if call[2]]):
            results |= notes
            for case, arm, steps in timed:
                results["cases"].setdefault(case, {})[arm] = steps
            print(table(results), flush=True)
            if args.output:
                args.output.write_text(json.dumps(results, indent=1) + "\n")


def jobs_of(arm: str, args: argparse.Namespace) -> list[Job]:
    if arm == "loop":
        return [Job(arm, args.workloads, args.micro_batches[0])]
    if arm in _BEST:  # with the largest micro-batch that fits
        fitting = {name: args.best_tokens // WORKLOADS[name].max_length for name in args.workloads}
        return [Job(arm, [name], 1 << min(max(rows, 1), 32).bit_length() - 1) for name, rows in fitting.items()]
    jobs = [Job(arm, args.workloads, size) for size in args.micro_batches]
    variants = [name for name in args.variants if arm == "volley" or name not in _VOLLEY_VARIANTS]
    sizes = {"micro-batch-4": 4}
    return jobs + [Job(arm, args.workloads[:1], sizes.get(name, args.micro_batches[0]), name) for name in variants]


def measure_all(
    package: str, model: str, jobs: list[Job], args: argparse.Namespace
) -> tuple[list[tuple[str, str, Steps]], dict[str, str]]:
    """The steps of each case and arm, and what else the results should say."""
    timed, notes, config = [], {}, AutoConfig.from_pretrained(model)
    if package == "trl" and checkpoints.has_linear_attention(config):
        notes["linear_attention"] = import_module("benchmarks.common.linear_attention").speed_up(config)
    for job in jobs:
        try:
            for case, steps in measure(package, model, job, args).items():
                print(job.arm, case, json.dumps(steps), flush=True)
                timed.append((case, job.arm, steps))
        except Exception:  # such as running out of memory. The other jobs still count.
            logging.exception("%s failed.", job)
        gc.collect()
        torch.cuda.empty_cache()
    return timed, notes


def measure(package: str, model: str, job: Job, args: argparse.Namespace) -> dict[str, Steps]:
    settings = settings_of(package, job, args)
    ahead = settings.get("max_staleness", 0)  # batches that are started and never trained on, so that nothing drains
    shares = [False, True] if args.half_flat and package == "volley" and not job.variant else [False]
    count = args.stale_steps if ahead else (package == "trl" and args.trl_steps) or args.steps
    timed = [(name, flat) for name in job.workloads for flat in shares for _ in range(count)]
    plan, warm_ups = [(name, False) for name in job.workloads] + timed + timed[-1:] * ahead, len(job.workloads)
    lengths = [WORKLOADS[name].lengths for name, _ in plan]
    if (varies := len(set(lengths[0])) > 1) and not ahead:
        lengths[:warm_ups] = map(warm_up_lengths, lengths[:warm_ups])
    lora = args.lora and {"r": args.lora, "lora_dropout": 0.05 * (job.variant == "dropout")}
    batches = [(WORKLOADS[name], prompts(name, flat, seed)) for seed, (name, flat) in enumerate(plan)]
    prepare = import_module("benchmarks.common.ablations").replay_drafts if job.variant == "recorded-drafts" else None
    if package == "loop":
        steps = import_module("benchmarks.common.own_loop").train(model, batches, reward, args.memory_budget)
    else:
        steps = step_runs.train(
            package, model, Dataset.from_list([row for _, rows in batches for row in rows]), reward,
            settings | {"max_steps": len(plan)}, args.kv_gib, lora or None, warm_ups, lengths if varies else None,
            stops_after=len(plan) - ahead, prepare=prepare,
        )  # fmt: skip
    cases: dict[str, Steps] = {}
    for (name, flat), step in zip(timed, steps[warm_ups:], strict=True):
        tokens = sum(WORKLOADS[name].lengths)
        trained = round(step["completions/mean_length"] * len(lengths[0]))
        assert trained == tokens or ahead
        kept = {key: round(value, 3) for key, value in step.items() if key.startswith(_KEPT)}
        kept |= {"micro_batch": job.micro_batch, "useful_tflop": useful_tflop(model, name, bool(lora)) / (1 + flat)}
        kept |= {"batch_tokens": tokens, "trained_tokens": trained} if ahead else {}
        if package == "volley" and name == job.workloads[0] and not flat and not varies:
            kept["first_update_seconds"] = round(steps[0]["step/update_seconds"], 3)
        size = (
            "" if job.variant or job.arm in _BEST or len(args.micro_batches) == 1 else f"micro-batch {job.micro_batch}"
        )
        cases.setdefault(", ".join(filter(None, [name, job.variant, size, "half flat" * flat])), []).append(kept)
    return cases


def settings_of(package: str, job: Job, args: argparse.Namespace) -> dict[str, Any]:
    workload = WORKLOADS[job.workloads[0]]
    length = workload.max_completion
    has_engine = package == "volley" or torch.cuda.is_available()
    loading = {"dtype": "float32" if job.variant == "float32" else "auto"}
    settings = {
        "shuffle_dataset": False,
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": workload.groups * GROUP_SIZE // job.micro_batch,
        "gradient_checkpointing": job.arm not in _BEST,
        "max_completion_length": length,
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []} if has_engine else {"min_new_tokens": length},
        "model_init_kwargs": loading | {"attn_implementation": _BEST.get(job.arm, "sdpa")},
    }
    if torch.cuda.is_available():  # both have the importance ratio, and so compute one loss
        settings |= {"use_vllm": True, "vllm_max_model_length": max(WORKLOADS[n].max_length for n in args.workloads)}
    if package == "volley":
        settings["memory_budget"] = args.memory_budget
    return settings | _VOLLEY_VARIANTS.get(job.variant, {})


def useful_tflop(model: str, name: str, is_frozen: bool) -> float:
    """Of the language model's matrix products, forward and backward, with each prompt once and nothing recomputed."""
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model).get_text_config())
    weights = sum(module.weight.numel() for module in built.modules() if isinstance(module, torch.nn.Linear))
    head, workload = built.get_output_embeddings().weight.numel(), WORKLOADS[name]
    prompt = workload.prompt_tokens + workload.image_tokens
    products = workload.groups * prompt * (weights - head) + sum(workload.lengths) * weights
    return round((4 if is_frozen else 6) * products / 1e12, 1)


def prompts(name: str, half_flat: bool, seed: int) -> list[dict[str, Any]]:
    rng, batch, rows = random.Random(seed), WORKLOADS[name].batch(seed, 100), list[dict[str, Any]]()
    for ids, image in zip(batch.prompts[::GROUP_SIZE], batch.images[::GROUP_SIZE], strict=True):
        text = " ".join(rng.choices(WORDS, k=len(ids)))
        row = {"prompt": [{"role": "user", "content": text}], "image": image} if image else {"prompt": text}
        rows.append(row | {"flat": half_flat and len(rows) % 2 == 0})
    return rows


def reward(flat: list[bool], **_: Any) -> list[float]:
    """Outside a flat group no reward is the group's mean, and so no advantage is zero."""
    return [0.0 if is_flat else float(row % 2) for row, is_flat in enumerate(flat)]


if __name__ == "__main__":
    main(parse_args())
