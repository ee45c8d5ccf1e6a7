"""Splits the questions, and keeps their samples in a file so that each is sampled once."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.experiments.draft_head.sampling import Group, sample_groups
from rollout.batching.groups import derive_seed

GROUP_SIZE, MAX_TOKENS = 8, 224
_BATCH = 24  # questions that are sampled together
_HELD_OUT = {"test": (0,), "tuning": (2,)}  # by the numbers of their batches
_FIRST_TRAINING_BATCH = 3


class Store:
    def __init__(self, path: Path, model: Any, tokenizer: Any, questions: list[str]) -> None:
        self._path, self._model, self._tokenizer, self._questions = path, model, tokenizer, questions
        settings = {"model": model.name_or_path, "group_size": GROUP_SIZE, "max_tokens": MAX_TOKENS}
        self._saved: dict[Any, Any] = torch.load(path, mmap=True) if path.exists() else {"settings": settings}
        if self._saved.get("settings") != settings:
            raise ValueError(f"{path} does not hold samples with {settings}. Name another file.")

    def held_out(self, name: str) -> list[Group]:
        return [group for number in _HELD_OUT[name] for group in self._batch(number)]

    def training(self, tokens: int) -> list[Group]:
        """Returns as many whole groups as have at most `tokens` sampled tokens together."""
        groups: list[Group] = []
        number = _FIRST_TRAINING_BATCH
        while True:
            for group in self._batch(number):
                tokens -= group.sampled
                if tokens < 0:
                    return groups
                groups.append(group)
            number += 1

    def _batch(self, number: int) -> list[Group]:
        asked = range(number * _BATCH, (number + 1) * _BATCH)
        if asked.stop > len(self._questions):
            raise ValueError(f"this needs {asked.stop} questions or more, and the dataset has {len(self._questions)}.")
        chats = [[{"role": "user", "content": self._questions[at]}] for at in asked]
        prompts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        if number not in self._saved:
            seeds = torch.tensor([[derive_seed(at, row) for row in range(GROUP_SIZE)] for at in asked])
            sampled = sample_groups(self._model, prompts, seeds, MAX_TOKENS)
            print(f"Sampled {sum(group.sampled for group in sampled):,} tokens for batch {number}.", flush=True)
            self._saved[number] = [vars(group) for group in sampled]
            unfinished = self._path.with_name(self._path.name + ".part")
            torch.save(self._saved, unfinished)
            unfinished.replace(self._path)
        groups = [Group(**fields) for fields in self._saved[number]]
        if [group.tokens[0, : group.prompt_length].tolist() for group in groups] != prompts:
            raise ValueError(f"{self._path} holds samples for other questions. Name another file.")
        return groups
