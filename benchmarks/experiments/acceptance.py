"""How often drafts are right, in a real model's answers to maths questions.

`python -m benchmarks.experiments.acceptance` reads the recorded answers. With `--data`, it records new ones first.

The recorded answers hold the tokens of the first eight test questions of GSM8K (Cobbe et al., 2021, "Training Verifiers
to Solve Math Word Problems"). Copyright (c) 2021 OpenAI, MIT licence: https://github.com/openai/grade-school-math
"""

import argparse
import json
from array import array
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.replay import HITS
from benchmarks.common.workloads import GROUP_SIZE
from benchmarks.experiments.data import add_data_arguments, read_questions
from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.backends.resident.ops import plain
from rollout.backends.resident.queries import Queries
from rollout.backends.resident.speculation.drafter import MAX_WIDTH, Drafter

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ANSWERS = HITS.with_name("answers.json")


def sample_answers(name: str, questions: list[str]) -> list[dict[str, Any]]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="auto"), AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": f"{question} Think step by step."}] for question in questions]
    with RolloutSampler(model, tokenizer, RolloutConfig(max_model_len=1024, seed=0)) as sampler:
        sampler.sync_weights()
        rows = sampler.generate(chats, Sampling(max_tokens=512), n=GROUP_SIZE)
    groups = [rows[at : at + GROUP_SIZE] for at in range(0, len(rows), GROUP_SIZE)]
    return [{"prompt": rows[0].prompt_token_ids, "answers": [row.token_ids for row in rows]} for rows in groups]


def hits_of(prompt: list[int], answers: list[list[int]]) -> list[str]:
    """For each answer, a digit for each token: how many drafts in a row are right, if the first is for that token.

    A group's rows go in step, so none drafts from text that a sibling has yet to write.
    """
    drafter, siblings = Drafter(plain, torch.device("cpu")), [array("i", prompt) for _ in answers]
    rows: list[Any] = [SimpleNamespace(tokens=one, siblings=siblings, prompt_length=len(prompt)) for one in siblings]
    hits = [""] * len(answers)
    for at in range(max(map(len, answers))):
        running = [number for number, answer in enumerate(answers) if at < len(answer)]
        drafter.load([rows[number] for number in running], 1)
        positions = torch.full((len(running), MAX_WIDTH), len(prompt) + at - 1, dtype=torch.int32)
        drafts, last = torch.zeros_like(positions), positions + MAX_WIDTH
        drafter.propose(Queries(drafts, positions, last))
        for number, guesses in zip(running, drafts.masked_fill(positions < 0, -1)[:, 1:].tolist(), strict=True):
            # A right guess at the last token saves no step.
            is_right = [guess == token for guess, token in zip(guesses, answers[number][at:-1], strict=False)]
            hits[number] += str([*is_right, False].index(False))
            siblings[number].append(answers[number][at])
    return hits


def tokens_per_step(hits: list[str], drafts: int) -> float:
    steps = 0
    for answer in hits:
        at = 0
        while at < len(answer):
            at, steps = at + 1 + min(int(answer[at]), drafts), steps + 1
    return sum(map(len, hits)) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser, required=False)
    parser.add_argument("--questions", type=int, default=8, help="how many of the dataset's first questions to ask")
    parser.add_argument("--model", default=MODEL, help="the model that answers them")
    parser.add_argument("--folder", type=Path, help=f"holds {ANSWERS.name} and {HITS.name}; `--data` needs it")
    args = parser.parse_args()
    if args.data and not args.folder:
        parser.error(f"--data needs --folder. To replace the published record, name {HITS.parent}.")
    folder = args.folder or HITS.parent
    if args.data:
        folder.mkdir(parents=True, exist_ok=True)
        groups = sample_answers(args.model, read_questions(args)[: args.questions])
        (folder / ANSWERS.name).write_text(json.dumps(groups, separators=(",", ":")) + "\n")
    hits = [answer for group in json.loads((folder / ANSWERS.name).read_text()) for answer in hits_of(**group)]
    (folder / HITS.name).write_text(json.dumps(hits, indent=0) + "\n")
    print(f"{len(hits)} answers, of {sum(map(len, hits)):,} tokens")
    for drafts in (1, 2, 3, 5, 7):
        print(f"{drafts} drafts a step: {tokens_per_step(hits, drafts):.2f} tokens a step")


if __name__ == "__main__":
    main()
