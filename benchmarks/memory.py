"""Train on one GPU with no memory setting, and compare the peak with the plan: `python -m benchmarks.memory`."""

import argparse
import json
import logging
import random
import tempfile
from typing import Any

import psutil
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

import trainers
from benchmarks.common.gpu_memory import Peaks, taken
from benchmarks.common.shapes import SHAPES, random_model
from benchmarks.common.workloads import WORDS
from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.memory.sizes import GIB


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="qwen2.5-1.5b", choices=SHAPES)
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--lora", action="store_true")
    add("--leave-gib", type=float, help="fill the rest of the GPU with a ballast tensor")
    add("--memory-budget", default="auto", help="Volley's `memory_budget`, such as 24GiB")
    add("--stock", action="store_true", help="TRL's own trainer, with `use_vllm=True` and its defaults")
    add("--rows", type=int, default=256)
    add("--micro-batch", type=int, default=16)
    add("--steps", type=int, default=2, help="optimizer state exists from the second")
    add("--cycles", type=int, help="instead of training, sync, generate and sleep this many times")
    return parser.parse_args()


def train(args: argparse.Namespace, tokenizer: Any, folder: str, ballast: int, peaks: Peaks) -> dict[str, Any]:
    model, package = random_model(args.model), trl if args.stock else trainers
    if args.stock:  # its engine reads a checkpoint
        model.config.name_or_path = model.name_or_path = folder
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    config = package.GRPOConfig(
        folder, use_vllm=True, per_device_train_batch_size=args.micro_batch, num_generations=16,
        gradient_accumulation_steps=args.rows // args.micro_batch, max_completion_length=512, max_steps=args.steps,
        logging_steps=1, report_to="none", save_strategy="no", disable_tqdm=True,
        **({} if args.stock else {"memory_budget": args.memory_budget}),
    )  # fmt: skip
    rng = random.Random(0)
    data = Dataset.from_list([{"prompt": " ".join(rng.choices(WORDS, k=192))} for _ in range(256)])
    adapter = LoraConfig(r=16, target_modules="all-linear") if args.lora else None

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [ids[0] % 1000 / 1000 for ids in completion_ids]

    trainer = package.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, peft_config=adapter)
    with peaks:
        trainer.train()
    last = trainer.state.log_history[-2]
    result = {"step_seconds": last["step_time"], "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"]}
    result |= {"logprob_gap": last["sampling/sampling_logp_difference/mean"]}
    if not args.stock:
        plan = trainer.sampler.plan
        result |= {"plan": plan.placement.description, "planned_gib": (plan.peak - ballast) / GIB}
        updates = [entry["step/update_seconds"] for entry in trainer.state.log_history[:-1]]
        result |= {"first_update_seconds": updates[0], "update_seconds": updates[-1]}
        result["budget_gib"] = (plan.demand.budget - ballast) / GIB
        result |= {key: value for key, value in last.items() if key.startswith("rollout/") and "seconds" in key}
    return result


def cycle(args: argparse.Namespace, tokenizer: Any, peaks: Peaks) -> dict[str, Any]:
    model, used = random_model(args.model), {}
    config = RolloutConfig(max_model_len=256, engine_kwargs={"enable_sleep_mode": True, "kv_cache_memory_bytes": GIB})
    with RolloutSampler(model, tokenizer, config) as sampler, peaks, torch.no_grad():
        for number in range(1, args.cycles + 1):
            model.model.norm.weight.uniform_(0.5, 1.5)
            sampler.sync_weights()
            (completion,) = sampler.generate([list(range(100, 200))], Sampling(max_tokens=8, ignore_eos=True))
            if number in (10, args.cycles // 2, args.cycles):
                used[f"gpu_gib_after_{number}"] = taken() / GIB
                used[f"host_gib_after_{number}"] = psutil.Process().memory_info().rss / GIB
                logging.getLogger("rollout").info("Cycle %d: %s %s", number, used, sampler.stats.seconds)
        ids = torch.tensor([completion.prompt_token_ids + completion.token_ids], device=model.device)
        expected = model(ids).logits[0, -9:-1].float().log_softmax(-1)[range(8), completion.token_ids].cpu()
        gap = (expected - torch.tensor(completion.logprobs)).abs().mean().item()
        return (
            used | {"last_logprob_gap": gap} | {f"{key}_seconds": value for key, value in sampler.stats.seconds.items()}
        )


def main(args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rollout").setLevel(logging.INFO if args.cycles else logging.WARNING)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, model_max_length=32768)
    # The process's own context counts against what is left.
    size = int(torch.cuda.mem_get_info()[0] + taken() - args.leave_gib * GIB) if args.leave_gib else 0
    ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
    peaks = Peaks()
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = (
                cycle(args, tokenizer, peaks) if args.cycles else train(args, tokenizer, folder, len(ballast), peaks)
            )
        except Exception as error:  # how a job fails is a result too
            logging.exception("The job failed.")
            result = {"failed": f"{type(error).__name__}: {error}"[:500]}
    if peaks.with_cache:
        result |= {
            "peak_in_use_gib": (peaks.in_use - size) / GIB,
            "peak_with_cache_gib": (peaks.with_cache - size) / GIB,
        }
    print(json.dumps({key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}))


if __name__ == "__main__":
    main(parse_args())
