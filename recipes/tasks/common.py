"""What the shipped tasks share."""

from typing import Any

from datasets import Dataset, DatasetDict


def split(rows: list[dict[str, Any]], held_out: int) -> DatasetDict:
    return DatasetDict(train=Dataset.from_list(rows[held_out:]), test=Dataset.from_list(rows[:held_out]))


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def reply(completion: Any) -> str:
    """Returns what the model said last.

    A completion is text after a plain prompt, and a list of messages after chat.
    """
    if isinstance(completion, str):
        return completion
    return completion[-1].get("content") or "" if completion[-1]["role"] == "assistant" else ""
