"""Maths with answers that can be verified."""

from typing import Any

from trl.rewards import accuracy_reward, get_soft_overlong_punishment

from recipes.tasks.common import reply

# The lengths that TRL's own script gives this name.
soft_overlong_punishment = get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)


def math_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the boxed result equals `answer`, which may be a solution that ends in `#### 72`, as in GSM8K."""
    finals = ["" if one is None else str(one).rpartition("####")[2].strip() for one in answer]
    # Outside delimiters, math-verify would read only the first number of `2\sqrt{3}`.
    golds = [final if not final or "$" in final or "\\boxed" in final else f"${final}$" for final in finals]
    return accuracy_reward([[{"content": reply(completion)}] for completion in completions], golds)
