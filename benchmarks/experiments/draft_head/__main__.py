"""Teaches the draft head from a policy's own samples, on the CPU, and counts tokens a step on other questions.

Run `python -m benchmarks.experiments.draft_head --data gsm8k.jsonl --samples samples.pt`.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.experiments.data import add_data_arguments, read_questions
from benchmarks.experiments.draft_head.replay import count_steps, hits_of, teach
from benchmarks.experiments.draft_head.store import GROUP_SIZE, MAX_TOKENS, Store
from rollout.backends.resident.ops import plain
from rollout.backends.resident.speculation.drafter import NgramDrafter
from rollout.backends.resident.speculation.head.drafter import HeadDrafter
from rollout.backends.resident.speculation.head.learner import Learner
from rollout.backends.resident.speculation.head.vocabulary import Tables
from rollout.backends.resident.speculation.text import GroupText

_DRAFTS = 1, 2, 3, 4
_GROUPS_A_BATCH = 4


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_data_arguments(parser, required=True)
    add = parser.add_argument
    add("--samples", type=Path, required=True, help="samples are kept in this file, and a later run reads them")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model of the Llama family")
    add("--tokens", type=int, default=500_000, help="the most sampled tokens to learn from")
    add("--held-out", choices=["test", "tuning"], default="test", help="the questions to measure on")
    add("--output", type=Path, help="write the results here as JSON")
    add("--hits", type=Path, help="write the head's hits and misses here, for `benchmarks.job` to replay")
    args = parser.parse_args()
    if args.tokens < _GROUPS_A_BATCH * GROUP_SIZE * MAX_TOKENS:
        parser.error(f"--tokens must be at least {_GROUPS_A_BATCH * GROUP_SIZE * MAX_TOKENS}.")
    return args


def measure(hits: list[list[str]]) -> dict[str, float]:
    """Returns tokens a step, and its standard error over the questions. `hits` has each question's rows."""
    tokens = torch.tensor([sum(map(len, rows)) for rows in hits])
    steps = torch.tensor(list(map(count_steps, hits))).float()
    ratio = tokens.sum() / steps.sum()
    error = (tokens - ratio * steps).std() / steps.mean() / len(hits) ** 0.5
    return {"tokens_a_step": round(float(ratio), 3), "standard_error": round(float(error), 3)}


def main(args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).requires_grad_(False)
    store = Store(args.samples, model, AutoTokenizer.from_pretrained(args.model), read_questions(args))
    held_out, taught = store.held_out(args.held_out), store.training(args.tokens)
    tables, text = Tables(model.get_input_embeddings().weight, model.lm_head.weight), GroupText(model.device)
    learner = Learner(tables)
    head = HeadDrafter(plain, text, learner, tables, GROUP_SIZE)
    for at in range(0, len(taught), _GROUPS_A_BATCH):
        teach(head, taught[at : at + _GROUPS_A_BATCH])
    result = {
        "model": args.model,
        "torch": torch.__version__,
        "training": {"questions": len(taught), "tokens": learner.tokens, "optimizer_steps": learner.steps},
        args.held_out: {"questions": len(held_out), "tokens": sum(group.sampled for group in held_out)},
    }
    for name, drafter in (("ngrams", NgramDrafter(plain, text)), ("head", head)):
        hits = {drafts: [hits_of(drafter, group, drafts) for group in held_out] for drafts in _DRAFTS}
        result[name] = {drafts: measure(own) for drafts, own in hits.items()}
    print(json.dumps(result, indent=2))
    if args.output:
        args.output.write_text(json.dumps(result, indent=2) + "\n")
    if args.hits:
        args.hits.write_text(json.dumps([row for rows in hits[_DRAFTS[-1]] for row in rows], indent=0) + "\n")


if __name__ == "__main__":
    main(parse_args())
