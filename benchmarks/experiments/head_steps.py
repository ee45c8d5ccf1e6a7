"""Times whole steps with the draft head and with n-grams, on a small, deep model that is first trained on real text.

Run `python -m benchmarks.experiments.head_steps` on a GPU. The text is the Python source of the installed packages.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from benchmarks.common import source_model
from benchmarks.common.decoders import give_head, head_of
from benchmarks.common.machine import machine
from benchmarks.job.clock import now
from benchmarks.job.data import reward
from rollout import RolloutConfig, RolloutSampler, Sampling
from trainers import GRPOConfig, GRPOTrainer

_GROUP_SIZE, _DRAWN_GROUPS, _PROBED_GROUPS = 8, 16, 4  # the head serves up to 128 rows
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", type=Path, required=True, help="the model's folder. If it is missing, the model is trained first")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--model-tokens", type=int, default=20_000_000, help="that the model is trained on")
    add("--tokens", type=int, default=20_000_000, help="that are drawn with the head before steps are timed")
    add("--length", type=int, default=1024, help="of each completion. A prompt has an eighth of that")
    add("--rows", type=int, nargs="+", default=[8, 32], help="in a step")
    add("--steps", type=int, default=12, help="that are timed")
    add("--warm-ups", type=int, default=5, help="in which most graphs are captured")
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args(argv)


def load(folder: Path) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", device_map=_DEVICE)
    return model, AutoTokenizer.from_pretrained(folder)


def learning_curve(args: argparse.Namespace, prompts: Iterator[str]) -> tuple[Any, list[dict[str, float]]]:
    """Returns the head, and its tokens a step at each doubling of the tokens drawn, always on the same 32 rows."""
    config = RolloutConfig(draft_head=True, max_model_len=2 * args.length, memory_budget="8GiB")
    sampling, curve = Sampling(max_tokens=args.length, ignore_eos=True), list[dict[str, float]]()
    probe, drawn = list(islice(prompts, _PROBED_GROUPS)), 0
    with RolloutSampler(*load(args.model), config) as sampler, sampler.awake():
        while drawn < args.tokens:
            goal = min(max(2 * drawn, 1), args.tokens)
            while drawn < goal:
                sampler.generate(list(islice(prompts, _DRAWN_GROUPS)), sampling, n=_GROUP_SIZE)
                drawn += sampler.stats.completion_tokens
            taught = head_of(sampler).tokens
            sampler.generate(probe, sampling, n=_GROUP_SIZE)
            rate = 1 / (1 - sampler.stats.accepted_drafts / sampler.stats.completion_tokens)
            curve.append({"drawn": drawn, "taught": taught, "tokens_a_step": round(rate, 3)})
            print(json.dumps(curve[-1]), flush=True)
        return head_of(sampler), curve


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_log(self, *_: Any, **__: Any) -> None:
        self.ends.append(now())


def time_steps(args: argparse.Namespace, prompts: list[str], rows: int, head: Any) -> dict[str, float]:
    """It gives the mean, not the median, since the head learns in only some steps."""
    model, tokenizer = load(args.model)
    steps, clock = args.warm_ups + args.steps, _Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder, draft_head="auto" if head else "false", num_generations=_GROUP_SIZE, max_steps=steps,
            per_device_train_batch_size=rows, max_completion_length=args.length, logging_steps=1,
            generation_kwargs={"ignore_eos": True, "stop_token_ids": []}, use_vllm=True, use_cpu=_DEVICE == "cpu",
            vllm_max_model_length=2 * args.length, save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        trainer = GRPOTrainer(
            model, reward, config,
            train_dataset=Dataset.from_dict({"prompt": prompts}), processing_class=tokenizer, callbacks=[clock],
        )  # fmt: skip
        trainer.remove_callback(PrinterCallback)
        assert trainer.sampler
        with trainer.sampler as sampler:
            if head:
                give_head(sampler, head)
            trainer.train()
    seconds = [end - start for start, end in pairwise(clock.ends[args.warm_ups - 1 : steps])]
    found = {"seconds": mean(seconds), "deviation": stdev(seconds)}
    for key in ("rollout/tokens_per_step", "rollout/decode_seconds", "step/update_seconds"):
        found[key] = mean(entry[key] for entry in trainer.state.log_history[args.warm_ups : steps])
    return {name: round(value, 3) for name, value in found.items()}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    if not args.model.exists():
        source_model.write_model(args.model, args.tokenizer, args.model_tokens, args.length)
        torch.cuda.empty_cache()
    prompts = source_model.held_out_prompts(AutoTokenizer.from_pretrained(args.model), args.length // 8)
    timed = [next(prompts) for _ in range((args.warm_ups + args.steps) * max(args.rows) // _GROUP_SIZE)]
    head, curve = learning_curve(args, prompts)
    result: dict[str, Any] = {"machine": machine(), "curve": curve, "rows": {}}
    for rows in args.rows:
        arms = {"ngrams": time_steps(args, timed, rows, None), "head": time_steps(args, timed, rows, head)}
        result["rows"][rows] = arms | {"speed": round(arms["ngrams"]["seconds"] / arms["head"]["seconds"], 3)}
        print(rows, "rows:", json.dumps(result["rows"][rows]), flush=True)
    if args.output:
        args.output.write_text(json.dumps(result, indent=1) + "\n")
    return result


if __name__ == "__main__":
    main()
