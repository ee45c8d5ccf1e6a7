"""Replacing groups whose rewards are all equal."""

import itertools
import json
from functools import partial

import pytest
import torch
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from tests.helpers.dynamic_sampling import assert_trains_as_trl_does_on_the_chosen_rows, every_fourth
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.parity import run, worst_error
from tests.helpers.training import GAP, RATIO, arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOTrainer
from trainers.generation.dynamic_sampling import fill

SAMPLED = {"rollout_func": None}


@pytest.mark.parametrize(
    "settings", [{}, {"beta": 0.1, "scale_rewards": "batch", "num_iterations": 2}], ids=["dapo", "kl"]
)
def test_the_step_and_its_metrics_are_those_of_the_chosen_rows(tmp_path, settings):
    ours = assert_trains_as_trl_does_on_the_chosen_rows(tmp_path, **settings)
    assert logged(ours, "dynamic_sampling/sampled_reward") < logged(ours, "reward")
    assert len(ours.tokens) == (2 if settings else 1)  # no pass over a discarded row


def test_a_replacement_keeps_its_rows_on_the_same_ranks():
    first, second = [True, True, True, False, True], [False, True, True, False, False]
    assert fill([first, second], 4, rows_per_rank=20) == [(1, 0), (1, 3), (1, 4), (0, 3), (0, 4)]
    assert fill([first, second], 4, rows_per_rank=10) == [(1, 0), (0, 1), (0, 2), (0, 3), (1, 3)]


@pytest.mark.cpu
def test_it_fills_the_batch_through_vllm_with_stop_strings(tmp_path):
    settings = {"dynamic_sampling": 20, "top_p": 0.9, "generation_kwargs": {"stop": list("aeiou")}} | RATIO
    trainer = build_trainer(tmp_path, reward=every_fourth, trainer_options={"train_dataset": prompts(64)}, **settings)
    trainer.train()
    trainer.sampler.close()
    assert trainer.sampler.stats.decoder == "engine"
    assert logged(trainer, "frac_reward_zero_std") == [0] * 3
    assert max(logged(trainer, "dynamic_sampling/discarded")) > 0.5
    assert min(logged(trainer, "completions/clipped_ratio")) < 1
    assert max(logged(trainer, GAP)) < 1e-3


def test_it_ends_when_no_group_qualifies(tmp_path):
    trainer = run(tmp_path, reward=lambda prompts, **_: [1.0] * len(prompts), dynamic_sampling=3)
    assert logged(trainer, "dynamic_sampling/extra_rounds") == [3, 3]
    assert logged(trainer, "dynamic_sampling/discarded") == [0.75, 0.75]
    assert logged(trainer, "frac_reward_zero_std") == [1, 1]
    assert logged(trainer, "grad_norm") == [0, 0]


def test_it_changes_nothing_when_every_group_qualifies(tmp_path):
    on, off = (run(tmp_path, trainer_options=SAMPLED, dynamic_sampling=rounds) for rounds in (3, 0))
    assert logged(on, "dynamic_sampling/discarded") == [0, 0]
    assert worst_error(on.gradients, off.gradients) == 0
    assert not any("dynamic" in key for key in on.evaluate())


@pytest.mark.parametrize("streamed", [False, True], ids=["table", "stream"])
def test_a_resumed_run_repeats_the_whole_one(tmp_path, streamed):
    def build():
        data = prompts(200).to_iterable_dataset() if streamed else prompts(200)
        settings = {"dynamic_sampling": 20, "top_p": 0.8, "save_strategy": "steps", "save_steps": 2, "max_steps": 3}
        settings |= RATIO
        options = {"train_dataset": data}
        return build_trainer(tmp_path, reward=every_fourth, trainer_options=options, decoder="transformers", **settings)

    whole, resumed = build(), build()
    whole.train()
    assert max(logged(whole, GAP)) < 1e-3  # each row is scored over the supports of its own round
    assert logged(whole, "frac_reward_zero_std") == [0, 0, 0]
    assert logged(whole, "rollout/rows") == [8 * (n + 1) for n in logged(whole, "dynamic_sampling/extra_rounds")]
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed._logs["prompt"] == whole._logs["prompt"]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())

    file = tmp_path / "checkpoint-2/dynamic_sampling.json"
    assert streamed or json.loads(file.read_text()).keys() == {"format", "prompts_drawn"}
    file.write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        build().train(resume_from_checkpoint=str(file.parent))


def test_environments_keep_the_observations_that_they_were_sampled_with(tmp_path):
    numbers, scored = itertools.count(), {}

    class Ticket:
        def reset(self, **_):
            return f" ticket {next(numbers)}"

        def ping(self) -> str:
            """Answer a call."""
            return "pong"

    def reward(prompts, completion_ids, **_):
        rewards = [
            low * (int(prompt[0]["content"].split()[0]) % 2)
            for prompt, low in zip(prompts, low_ids(completion_ids), strict=True)
        ]
        scored.update(zip(map(str, prompts), rewards, strict=True))
        return rewards

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = qwen3_chat_template
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": str(row)}]} for row in range(16)])
    options = {"processing_class": tokenizer, "train_dataset": data, "environment_factory": Ticket} | SAMPLED
    model = partial(tiny_model, max_position_embeddings=2048)
    settings = {"max_steps": 1, "gradient_accumulation_steps": 1, "shuffle_dataset": False, "dynamic_sampling": 9}
    trainer = run(tmp_path, model, reward=reward, trainer_options=options, **settings)
    assert logged(trainer, "dynamic_sampling/extra_rounds")[0] > 0
    assert logged(trainer, "frac_reward_zero_std") == [0]
    rewards = [scored[str(prompt)] for prompt in trainer._logs["prompt"]]
    assert rewards == pytest.approx(list(trainer._logs["rewards"]["reward"]))


def test_each_chosen_row_is_scored_under_its_own_constraint(tmp_path):
    patterns = [json.dumps({"regex": regex}) for regex in ("[a-z]{3}", "[0-9]{2,5}", "[A-Z]+")]
    data = prompts(200).map(lambda _, at: {"rule": patterns[at % 3]}, with_indices=True)
    trainer = run(
        tmp_path, reward=every_fourth, trainer_options={"train_dataset": data, "eval_dataset": None} | SAMPLED,
        dynamic_sampling=20, constraint_column="rule", vllm_importance_sampling_correction=True,
    )  # fmt: skip
    assert min(logged(trainer, "dynamic_sampling/extra_rounds")) > 0
    assert max(logged(trainer, GAP)) < 1e-3
    assert max(logged(trainer, "rollout/cut_short_share")) <= 1


@pytest.mark.parametrize("calls_trl", [True, False], ids=["shaped", "replaced"])
def test_a_subclasss_rewards_count_once(tmp_path, calls_trl):
    class Shaped(GRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, ids):
            rewards = torch.tensor(low_ids(ids))[:, None]
            if calls_trl:
                rewards = super()._calculate_rewards(inputs, prompts, completions, ids)
            return 100 + rewards * torch.tensor([ord(prompt[0]) % 4 == 0 for prompt in prompts])[:, None]

    args = arguments(tmp_path, decoder="transformers", dynamic_sampling=20)
    trainer = Shaped(tiny_model(), low_ids, args, prompts(200), None, tiny_tokenizer())
    trainer.train()
    assert logged(trainer, "frac_reward_zero_std") == [0] * 3
    assert max(logged(trainer, "dynamic_sampling/extra_rounds")) > 0
    assert all(100 < reward < 102 for reward in logged(trainer, "reward"))


@pytest.mark.parametrize("value", [True, -1, 1.5, "4"])
def test_it_must_be_a_number_of_rounds(tmp_path, value):
    with pytest.raises(ValueError, match="dynamic_sampling"):
        arguments(tmp_path, dynamic_sampling=value)
