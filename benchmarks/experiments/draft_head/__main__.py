"""Trains a draft head on a policy's own samples, on the CPU, and measures tokens a step on other questions.

Run `python -m benchmarks.experiments.draft_head --data gsm8k.jsonl --samples samples.pt`.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.experiments.acceptance import tokens_per_step
from benchmarks.experiments.data import add_data_arguments, read_questions
from benchmarks.experiments.draft_head.head import DraftHead
from benchmarks.experiments.draft_head.hits import head_hits, ngram_hits, with_noise_for_each_token
from benchmarks.experiments.draft_head.parallel import DEPTH
from benchmarks.experiments.draft_head.replay import HeadDrafter, NgramDrafter, count_steps
from benchmarks.experiments.draft_head.sampling import Group
from benchmarks.experiments.draft_head.store import GROUP_SIZE, MAX_TOKENS, Store
from benchmarks.experiments.draft_head.training import common_words, train
from benchmarks.experiments.draft_head.vocabulary import Vocabulary


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_data_arguments(parser, required=True)
    add = parser.add_argument
    add("--samples", type=Path, required=True, help="samples are kept in this file, and a later run reads them")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model of the Llama family")
    add("--tokens", type=int, default=175_000, help="the most sampled tokens to learn from")
    add("--passes", type=int, default=3, help="over those tokens")
    add("--words", type=int, default=2048, help="drafts are among so many common tokens, and the prompt's")
    add("--no-matches", action="store_true", help="the head is not given the n-grams that match")
    add("--held-out", choices=["test", "tuning"], default="test", help="the questions to measure on")
    add("--seed", type=int, default=0, help="of the head's weights and its training")
    add("--output", type=Path, help="write the results here as JSON")
    add("--hits", type=Path, help="write the head's hits here, for `benchmarks.common.replay`")
    args = parser.parse_args()
    if args.tokens < GROUP_SIZE * MAX_TOKENS or args.passes < 1 or args.words < 1:
        parser.error(f"--tokens must be at least {GROUP_SIZE * MAX_TOKENS}, and --passes and --words at least 1.")
    return args


def by_drafts(hits: list[list[str]]) -> dict[int, float]:
    rows = [row for group in hits for row in group]
    return {drafts: round(tokens_per_step(rows, drafts), 3) for drafts in range(1, DEPTH + 1)}


def at_own_pace(groups: list[Group], steps: list[int]) -> dict[str, float]:
    """Returns tokens a step, and its standard error over the questions."""
    tokens = torch.tensor([group.sampled - len(group.tokens) for group in groups])
    taken = torch.tensor(steps).float()
    ratio = tokens.sum() / taken.sum()
    error = (tokens - ratio * taken).std() / taken.mean() / len(groups) ** 0.5
    return {"tokens_a_step": round(float(ratio), 3), "standard_error": round(float(error), 3)}


def compare(head: DraftHead, output: Tensor, cases: list[tuple[Group, Vocabulary]]) -> dict[str, Any]:
    groups, ngrams = [group for group, _ in cases], NgramDrafter()
    other_noise = [
        head_hits(head, group, words, draw=with_noise_for_each_token(group, output, words)) for group, words in cases
    ]
    head_steps = [count_steps(group, HeadDrafter(head, words, *group.tokens.shape)) for group, words in cases]
    return {
        "in_step": {
            "ngrams": by_drafts([ngram_hits(group) for group in groups]),
            "head_with_noise_for_each_token": by_drafts(other_noise),
        },
        "at_own_pace": {
            "drafts": DEPTH,
            "ngrams": at_own_pace(groups, [count_steps(group, ngrams) for group in groups]),
            "head": at_own_pace(groups, head_steps),
        },
    }


def main(args: argparse.Namespace) -> None:
    questions = read_questions(args)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    store = Store(args.samples, model, AutoTokenizer.from_pretrained(args.model), questions)
    held_out, taught = store.held_out(args.held_out), store.training(args.tokens)
    output, common = model.lm_head.weight, common_words(taught, args.words)
    cases = [(one, Vocabulary(output, torch.cat([common, one.tokens[0, : one.prompt_length]]))) for one in held_out]

    torch.manual_seed(args.seed)
    examples = torch.cat([one.states[0, one.prompt_length - 1 : one.lengths[0] - 1] for one in taught[:32]])
    head = DraftHead(model.get_input_embeddings().weight, examples, uses_matches=not args.no_matches)
    passes, started = [], time.process_time()
    for number in train(head, output, taught, args.passes):
        seconds = round(time.process_time() - started)
        hits = [head_hits(head, *case) for case in cases]
        passes.append({"pass": number, "core_seconds": seconds, "in_step": by_drafts(hits)})
        print(json.dumps(passes[-1]), flush=True)
        started = time.process_time()

    result = {
        "settings": {
            name: getattr(args, name) for name in ("model", "tokens", "words", "no_matches", "held_out", "seed")
        },
        "torch": torch.__version__,
        "training": {"questions": len(taught), "tokens": sum(group.sampled for group in taught)},
        "held_out": {"questions": len(held_out), "tokens": sum(group.sampled for group in held_out)},
        "parameters": sum(parameter.numel() for parameter in head.parameters()),
        "passes": passes,
        **compare(head, output, cases),
    }
    result["in_step"]["head"] = by_drafts(hits)
    print(json.dumps(result, indent=2))
    if args.output:
        args.output.write_text(json.dumps(result, indent=2) + "\n")
    if args.hits:
        args.hits.write_text(json.dumps([row for group in hits for row in group], indent=0) + "\n")


if __name__ == "__main__":
    main(parse_args())
