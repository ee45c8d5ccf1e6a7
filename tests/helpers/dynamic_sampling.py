"""Rewards and checks for dynamic sampling."""

from functools import partial

import pytest
from datasets import Dataset

from tests.helpers.parity import assert_same_training, run, scripted
from tests.helpers.training import logged, low_ids, prompts


def every_fourth(prompts, completion_ids, log_extra, **_):
    """Flat for about three prompts in four."""
    log_extra("asked", prompts)
    return [low * (ord(prompt[0]) % 4 == 0) for prompt, low in zip(prompts, low_ids(completion_ids), strict=True)]


def assert_trains_as_trl_does_on_the_chosen_rows(folder, **settings):
    """TRL is handed, as its only rollout, the rows that we ended up with."""
    drawn, script = {}, scripted(tools=True)

    def recording(prompts, trainer):
        output = script(prompts, trainer)
        for row, prompt in enumerate(prompts):
            drawn.setdefault(prompt, []).append({key: values[row] for key, values in output.items()})
        return output

    def replaying(prompts, trainer):
        rows = [drawn[prompt].pop(0) for prompt in prompts]
        return {key: [row[key] for row in rows] for key in rows[0]}

    train = partial(run, folder, reward=every_fourth, max_steps=1, shuffle_dataset=False, **settings)
    ours = train(rollout=recording, dynamic_sampling=20, trainer_options={"train_dataset": prompts(2000)})
    chosen = Dataset.from_dict({"prompt": list(ours._logs["prompt"])[:: ours.num_generations]})
    stock = train(rollout=replaying, stock=True, trainer_options={"train_dataset": chosen})
    assert_same_training(ours, stock)
    assert logged(ours, "frac_reward_zero_std") == [0]
    assert logged(ours, "dynamic_sampling/discarded")[0] >= 0.5
    for key, value in stock.state.log_history[0].items():
        if key.startswith(("reward", "completions/")):
            assert logged(ours, key) == [pytest.approx(value)], key
    assert ours._logs["extra"]["asked"] == ours._logs["prompt"]
    assert ours._logs["completion"] == stock._logs["completion"]
    return ours
