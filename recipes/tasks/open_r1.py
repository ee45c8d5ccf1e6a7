"""The rewards that open-r1's recipes name, with the keys that tune them. Lengths are in characters."""

import math
import re
from dataclasses import dataclass
from typing import Any

from trl.rewards import accuracy_reward, get_soft_overlong_punishment

from recipes.tasks.common import reply

_OPENING, _MIDDLE = "<think>\n", "\n</think>\n<answer>\n"
_STEP_MARKS = re.compile(r"\A\d+\.|Step \d+:|\n[-*]|(?:First|Second|Next|Finally),")
NAMES = (
    "accuracy", "format", "tag_count", "reasoning_steps", "length", "cosine", "repetition_penalty", "code_format",
    "soft_overlong_punishment",
)  # fmt: skip
RUN_CODE = ("code", "binary_code", "ioi_code", "cf_code")


@dataclass
class OpenR1Rewards:
    """Its fields are keys of a recipe, and its methods in `NAMES` are rewards."""

    cosine_min_value_wrong: float = 0.0
    cosine_max_value_wrong: float = -0.5
    cosine_min_value_correct: float = 0.5
    cosine_max_value_correct: float = 1.0
    cosine_max_len: int = 1000
    repetition_n_grams: int = 3
    repetition_max_penalty: float = -1.0
    code_language: str = "python"
    max_completion_len: int = 16384
    soft_punish_cache: int = 4096

    def accuracy(self, completions: list[Any], solution: list[Any]) -> list[float | None]:
        return accuracy_reward([[{"content": reply(one)}] for one in completions], list(map(str, solution)))

    def format(self, completions: list[Any]) -> list[float]:
        return [float(_answer(reply(one)) is not None) for one in completions]

    def code_format(self, completions: list[Any]) -> list[float]:
        after_fence = ((_answer(reply(one)) or "").partition(f"```{self.code_language}")[2] for one in completions)
        return [float("```" in text) for text in after_fence]

    def tag_count(self, completions: list[Any]) -> list[float]:
        tags = _OPENING, "\n</think>\n", "\n<answer>\n", "\n</answer>"
        return [sum(reply(one).count(tag) == 1 for tag in tags) / len(tags) for one in completions]

    def reasoning_steps(self, completions: list[Any]) -> list[float]:
        return [min(3, len(_STEP_MARKS.findall(reply(one)))) / 3 for one in completions]

    def length(self, completions: list[Any], solution: list[Any]) -> list[float]:
        """From 0.5 for the batch's shortest to -0.5 for its longest. A wrong answer gets no more than 0."""
        sizes = [len(reply(one)) for one in completions]
        least, spread = min(sizes), max(sizes) - min(sizes)
        scores = (0.5 - (size - least) / spread if spread else 0.0 for size in sizes)
        marks = self.accuracy(completions, solution)
        return [min(0.0, score) if mark == 0 else score for score, mark in zip(scores, marks, strict=True)]

    def cosine(self, completions: list[Any], solution: list[Any]) -> list[float]:
        """Half a cosine, from a short answer's score to a long one's. A solution that cannot be read gives 1."""
        ends = {
            1.0: (self.cosine_max_value_correct, self.cosine_min_value_correct),
            0.0: (self.cosine_min_value_wrong, self.cosine_max_value_wrong),
            None: (1.0, 1.0),
        }
        scores = []
        for one, mark in zip(completions, self.accuracy(completions, solution), strict=True):
            (short, long), angle = ends[mark], math.pi * len(reply(one)) / self.cosine_max_len
            scores.append(long + (short - long) * math.cos(angle / 2) ** 2)
        return scores

    def repetition_penalty(self, completions: list[Any]) -> list[float]:
        """The share of a completion's n-grams of words that are repeats, times the greatest penalty."""
        scores, size = [], self.repetition_n_grams
        for words in (reply(one).lower().split() for one in completions):
            grams = [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]
            scores.append(self.repetition_max_penalty * (len(grams) - len(set(grams))) / max(1, len(grams)))
        return scores

    def soft_overlong_punishment(self, completion_ids: list[list[int]]) -> list[float]:
        return get_soft_overlong_punishment(self.max_completion_len, self.soft_punish_cache)(completion_ids)


def _answer(text: str) -> str | None:
    """Returns the answer, if the text is a thought and then an answer, with each tag on a line of its own."""
    answer, closing, _ = f"{text[len(_OPENING) :].partition(_MIDDLE)[2]}\n".rpartition("\n</answer>\n")
    return answer if closing and text.startswith(_OPENING) else None
