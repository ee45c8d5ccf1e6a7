"""How often drafts are right, in a real model's answers to maths questions.

Run `python -m benchmarks.experiments.acceptance`.
"""

import argparse
import json
from array import array
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.replay import HITS
from benchmarks.common.workloads import GROUP_SIZE
from benchmarks.experiments.questions import QUESTIONS
from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.backends.resident.ops import plain
from rollout.backends.resident.speculation.drafter import MAX_WIDTH, Drafter

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ANSWERS = HITS.with_name("answers.json")


def sample_answers() -> list[dict[str, Any]]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto"), AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": f"{question} Think step by step."}] for question in QUESTIONS]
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
        drafter.propose(drafts, positions, last)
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
    parser.add_argument("--sample", action="store_true", help=f"record new answers of {MODEL} first")
    if parser.parse_args().sample:
        ANSWERS.write_text(json.dumps(sample_answers(), separators=(",", ":")) + "\n")
    hits = [answer for group in json.loads(ANSWERS.read_text()) for answer in hits_of(**group)]
    HITS.write_text(json.dumps(hits, indent=0) + "\n")
    print(f"{len(hits)} answers, of {sum(map(len, hits)):,} tokens")
    for drafts in (1, 2, 3, 5, 7):
        print(f"{drafts} drafts a step: {tokens_per_step(hits, drafts):.2f} tokens a step")


if __name__ == "__main__":
    main()
