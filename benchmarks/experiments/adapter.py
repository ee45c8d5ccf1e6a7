"""How much of a LoRA's effect reaches the engine: `python -m benchmarks.experiments.adapter --data gsm8k.jsonl`.

It trains a bf16 model with GRPO. After some steps it scores texts in float32 under the base, under the adapter, and
under the weights that the engine got. The share is the engine's change in logprobs, projected on the adapter's.
"""

import argparse
import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from benchmarks.common.machine import machine
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream
from trainers import GRPOConfig, GRPOTrainer

Row = tuple[list[int], list[int]]  # a prompt and its completion
_NUMBER = re.compile(r"-?\d[\d,]*")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", required=True, help="JSON lines with GSM8K's `question` and `answer`")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--steps", nargs="+", type=int, default=[1, 5, 20], help="after which to measure")
    add("--held-out", type=int, default=64, help="questions whose written answers are scored")
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args()


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The share of the solution's numbers that a completion has. A small model seldom reaches the last one."""
    wanted = [set(_NUMBER.findall(text)) for text in answer]
    found = [set(_NUMBER.findall(chat[-1]["content"])) for chat in completions]
    return [len(own & numbers) / len(numbers) for own, numbers in zip(found, wanted, strict=True)]


class Measure(TrainerCallback):
    def __init__(self, trainer: Any, scorer: Any, steps: list[int], held_out: list[Row]) -> None:
        self._trainer, self._scorer, self._steps, self._held_out = trainer, scorer, steps, held_out
        self._base = copy.deepcopy(scorer.state_dict())
        self.results: list[dict[str, Any]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step not in self._steps:
            return
        backend = self._trainer.sampler._core.backend
        exact = dict(WeightStream(Policy(self._trainer.model)))
        copies = {
            "engine": {name: tensor.to(backend.dtype) for name, tensor in backend._weights},
            "nearest": {name: tensor.to(backend.dtype) for name, tensor in exact.items()},
        }
        for texts, rows in {"the step's rows": self._trained_rows(), "held-out answers": self._held_out}.items():
            before = self._logprobs(self._base, rows)
            effect = self._logprobs(exact, rows) - before
            result = {"step": state.global_step, "texts": texts, "tokens": len(effect), "moved": effect.abs().mean()}
            for name, weights in copies.items():
                result[name] = (self._logprobs(weights, rows) - before) @ effect / (effect @ effect)
            self.results.append(
                {key: round(float(one), 4) if torch.is_tensor(one) else one for key, one in result.items()}
            )
            print(json.dumps(self.results[-1]), flush=True)

    def _trained_rows(self) -> list[Row]:
        def unpadded(part: str) -> list[list[int]]:
            batches = self._trainer._buffered_inputs
            pairs = (pair for one in batches for pair in zip(one[f"{part}_ids"], one[f"{part}_mask"], strict=True))
            return [ids[mask.bool()].tolist() for ids, mask in pairs]

        return list(zip(unpadded("prompt"), unpadded("completion"), strict=True))

    @torch.no_grad()
    def _logprobs(self, weights: dict[str, torch.Tensor], rows: list[Row]) -> torch.Tensor:
        self._scorer.load_state_dict(weights, strict=False)  # a tied weight comes once
        scores = []
        for prompt, completion in rows:
            logits = self._scorer(torch.tensor([prompt + completion[:-1]]), logits_to_keep=len(completion)).logits[0]
            scores.append(logits.log_softmax(-1)[range(len(completion)), completion])
        return torch.cat(scores).double()


def main(args: argparse.Namespace) -> None:
    tokenizer, data = AutoTokenizer.from_pretrained(args.model), load_dataset("json", data_files=args.data)["train"]
    data = data.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]}, keep_in_memory=True)
    held_out = [
        (
            tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"],
            tokenizer(row["answer"])["input_ids"],
        )
        for row in data.take(args.held_out)
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder, learning_rate=1e-5, lr_scheduler_type="constant", max_steps=max(args.steps), num_generations=8,
            per_device_train_batch_size=16, max_completion_length=96, vllm_max_model_length=512, decoder="engine",
            model_init_kwargs={"dtype": "bfloat16"}, use_cpu=not torch.cuda.is_available(), report_to="none",
            save_strategy="no", logging_steps=1, disable_tqdm=True,
        )  # fmt: skip
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        trainer = GRPOTrainer(args.model, reward, config, data.skip(args.held_out), peft_config=adapter)
        scorer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        trainer.add_callback(measure := Measure(trainer, scorer, args.steps, held_out))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    gaps = [round(entry["rollout/logprob_gap"], 4) for entry in trainer.state.log_history[:-1]]
    print(f"The logprob gap of each step: {gaps}")
    if args.output:
        results = {"model": args.model, "machine": machine(), "shares": measure.results, "logprob_gaps": gaps}
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(parse_args())
