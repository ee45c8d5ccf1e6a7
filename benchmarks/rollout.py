"""Time TRL, lean vLLM and Volley on the same batches: `python -m benchmarks.rollout --model qwen2.5-1.5b`."""

import argparse
import json
import multiprocessing
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks import report
from benchmarks.common import checkpoints, worker
from benchmarks.common.arms import Setup
from benchmarks.common.shapes import SHAPES, write_random_model
from benchmarks.common.workloads import GROUP_SIZE, WORKLOADS, Requests, Workload

MAIN_ARMS = ("trl", "lean", "lean-2proc", "volley")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add(
        "--model",
        default="qwen2.5-1.5b",
        help=f"a checkpoint, or a shape to fill with random weights: {', '.join(SHAPES)}",
    )
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for a shape")
    add("--workloads", nargs="+", default=["short", "long", "document"], choices=WORKLOADS)
    add("--volley-only", nargs="*", default=[], choices=WORKLOADS, help="workloads for Volley's arm alone")
    add("--ablate", nargs="*", default=[], choices=WORKLOADS, help="workloads on which to add one technique at a time")
    add("--processes", nargs="+", default=list(worker.PROCESSES), choices=worker.PROCESSES)
    add("--repeats", type=int, default=3)
    add("--seconds", type=float, default=60, help="an arm stops repeating a workload that has had this long")
    add("--kv-gib", type=float, default=12, help="the KV cache of each arm")
    add("--at-once", type=int, default=1, help="how many engines the GPU can hold. Only one is ever timed at a time")
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    context = multiprocessing.get_context("spawn")
    pools = {process: ProcessPoolExecutor(1, context) for process in args.processes}
    for process, pool in pools.items():
        pool.submit(worker.preload, process)
    runs: dict[str, dict[str, list[worker.Run]]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder:
        model = folder if args.model in SHAPES else args.model
        if args.model in SHAPES:
            write_random_model(args.model, args.tokenizer, folder)
        config = AutoConfig.from_pretrained(model)
        longest = max(WORKLOADS[name].max_length for name in args.workloads + args.volley_only)
        rows = max(WORKLOADS[name].groups for name in args.workloads) * GROUP_SIZE
        has_images = any(WORKLOADS[name].image_tokens for name in args.workloads + args.volley_only + args.ablate)
        marks, options = (
            checkpoints.image_marks(config) if has_images else [],
            checkpoints.vllm_options(config, has_images),
        )
        setup = Setup(model, longest, rows, int(args.kv_gib * 2**30), marks[1] if marks else None, options)
        make = partial(Workload.batch, vocab_size=config.get_text_config().vocab_size, marks=marks)
        for at in range(0, len(pools), args.at_once):
            wave = args.processes[at : at + args.at_once]
            starts = {name: pools[name].submit(worker.start, name, setup, config.architectures[0]) for name in wave}
            for process, arms in {name: started.result() for name, started in starts.items()}.items():
                for arm in arms:
                    measure(pools[process], arm, args, make, runs)
                pools[process].submit(worker.stop)
                pools[process].shutdown()
        results = {"model": args.model, "machine": machine(), "workloads": score(model, runs)}
    if checkpoints.has_linear_attention(config):
        results["linear_attention"] = (
            f"vLLM's kernels, with the {options.get('gdn_prefill_backend', 'default')} prefill"
        )
    print(report.table(results))
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")


def measure(
    pool: ProcessPoolExecutor, arm: str, args: argparse.Namespace, make: Callable[..., Requests], runs: dict[str, Any]
) -> None:
    names = (args.workloads if arm in MAIN_ARMS else args.ablate) + (args.volley_only if arm == "volley" else [])
    if not names:
        return
    # The warm-up passes through most batch sizes, as its rows end one after another.
    warm_up = Workload(100, 1, groups=max(WORKLOADS[name].groups for name in args.workloads))
    seconds = []
    for seed in range(2 if arm == "volley" else 1):
        batch = make(warm_up, seed)
        lengths = [1 + (len(batch.prompts) - row) * 3 // 2 for row in range(len(batch.prompts))]
        lengths[0] += 64
        batch = batch._replace(lengths=lengths) if torch.cuda.is_available() else make(WORKLOADS[names[0]], -1)
        seconds.append(pool.submit(worker.run, arm, batch).result().seconds)
    for shown in (WORKLOADS[name] for name in names if WORKLOADS[name].image_tokens):  # and the image encoder
        seconds.append(pool.submit(worker.run, arm, make(replace(shown, completion_tokens=4), 0)).result().seconds)
    print(f"{arm}: warm-up " + ", then ".join(f"{value:.1f} s" for value in seconds), flush=True)
    for name in names:
        done: list[worker.Run] = runs[name].setdefault(arm, [])
        while len(done) < args.repeats and sum(run.seconds for run in done) < args.seconds:
            done.append(pool.submit(worker.run, arm, make(WORKLOADS[name], len(done))).result())
        print(f"{arm}: {name} " + ", ".join(f"{run.seconds:.2f} s" for run in done), flush=True)


@torch.no_grad()
def score(checkpoint: str, runs: dict[str, dict[str, list[worker.Run]]]) -> dict[str, Any]:
    """Every arm is scored one way: by Transformers' forward pass in the checkpoint's own type."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
    model = checkpoints.load_model(checkpoint, device_map=device)
    processor = (
        checkpoints.load_processing_class(checkpoint, True)
        if any(WORKLOADS[name].image_tokens for name in runs)
        else None
    )
    results: dict[str, Any] = defaultdict(dict)
    for name, by_arm in runs.items():
        for arm, done in by_arm.items():
            gaps = []
            for prompt, tokens, logprobs, image in done[0].scored:
                ids, shown = torch.tensor([prompt + tokens], device=device), {}
                if image and processor:
                    if model.config.image_token_id in tokens:  # which Transformers would want features for
                        continue
                    shown = dict(processor.image_processor(image, return_tensors="pt").to(device))
                    shown["mm_token_type_ids"] = (ids[:, :-1] == model.config.image_token_id).int()
                logits = model(ids[:, :-1], logits_to_keep=len(tokens), use_cache=False, **shown).logits[0].float()
                gaps.append(
                    logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu() - torch.tensor(logprobs)
                )
            results[name][arm] = {
                "seconds": [round(run.seconds, 3) for run in done],
                "token_gap": round(torch.cat(gaps).abs().mean().item(), 5),
                "sequence_gap": round(torch.stack([gap.sum() for gap in gaps]).abs().mean().item(), 3),
            }
    return results


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return ", ".join([device, *(f"{name} {import_module(name).__version__}" for name in ("vllm", "trl", "torch"))])


if __name__ == "__main__":
    main(parse_args())
