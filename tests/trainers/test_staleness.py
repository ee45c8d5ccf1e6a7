"""`max_staleness`: no prompt is lost or repeated, and each token keeps the logprob that it was drawn with."""

import json
import random
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import trl
from transformers import TrainerCallback

from rollout import Prompt
from rollout.errors import LogprobsDiffer
from tests.helpers.models import policy_logprobs, tiny_model, tiny_tokenizer
from tests.helpers.staleness import SMALL, STOPS, Run, on_policy_prompts, rows
from tests.helpers.training import GAP, arguments, logged, low_ids, prompts
from trainers import GRPOTrainer


@pytest.mark.parametrize("seed", range(8))
def test_each_prompt_is_trained_on_once_whole_and_in_time_however_a_run_is_broken_off(tmp_path, seed):
    rng = random.Random(seed)
    reuse, accumulation, groups = 1 + seed % 3 // 2, rng.randint(1, 2), rng.randint(1, 2)
    limit, steps, data = reuse * rng.randint(1, 4), rng.randint(5, 8), rows(rng.randint(9, 14))
    settings = {
        "seed": seed, "max_staleness": limit, "max_steps": steps, "num_iterations": reuse,
        "gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 2 * groups,
        "data": data.to_iterable_dataset() if seed % 4 == 3 else data,
        "top_k": rng.choice([0, 50]), "save_strategy": "steps", "save_steps": 1,
    }  # fmt: skip
    whole = Run(tmp_path / "whole", **settings).train()
    expected = on_policy_prompts(whole.trainer, -(-steps // reuse))
    assert Counter(whole.prompts()) == Counter(prompt for batch in expected for prompt in batch)
    for number in range(len(expected)):  # no batch of the data is trained on later than the limit allows
        trained = Counter(prompt for step, prompt, _ in whole.groups if step <= number * reuse + limit)
        assert trained >= Counter(prompt for batch in expected[: number + 1] for prompt in batch)
    assert 0 < max(logged(whole.trainer, "staleness/max")) <= limit
    assert all(len(ids) == 40 or ids[-1] in [*STOPS, 2] for *_, group in whole.groups for ids in group)
    tokens = sum(len(ids) for *_, group in whole.groups for ids in group)
    assert sum(logged(whole.trainer, "staleness/drawn_tokens")) == tokens
    assert sum(logged(whole.trainer, "rollout/completion_tokens")) == tokens

    step = rng.randrange(1, steps)
    resumed = Run(tmp_path / "resumed", **settings).train(tmp_path / f"whole/checkpoint-{step}")
    assert resumed.groups == [group for group in whole.groups if group[0] >= step]
    torch.testing.assert_close(resumed.trainer.model.state_dict(), whole.trainer.model.state_dict())


class Watcher(TrainerCallback):
    """Keeps the policy of each step, and each micro-batch with its step."""

    def __init__(self):
        self.policies, self.batches = [], []

    def on_step_begin(self, args, state, control, model, **_):
        self.policies.append(tiny_model(**SMALL))
        self.policies[-1].load_state_dict(model.state_dict())

    def on_step_end(self, args, state, control, **_):
        self.batches += [(state.global_step - 1, batch) for batch in self.trainer._buffered_inputs]


def rows_of(batch):
    for row, mask in enumerate(batch["completion_mask"].bool()):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
        yield prompt, batch["completion_ids"][row][mask].tolist(), batch["sampling_per_token_logps"][row][mask]


def test_each_token_has_the_logprob_of_the_weights_that_drew_it_and_the_loss_truncates_its_ratio(tmp_path):
    watcher = Watcher()
    settings = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    run = Run(tmp_path, options={"callbacks": [watcher]}, vllm_importance_sampling_clip_max=1.05, **settings)
    watcher.trainer = run.trainer
    run.train()
    spans, means = Counter(), []
    for step, batch in watcher.batches:
        ages = []
        for prompt, tokens, logprobs in rows_of(batch):
            under = torch.stack([policy_logprobs(one, prompt, tokens) for one in watcher.policies[: step + 1]])
            gaps, drawn_at = (under - logprobs).abs().min(0)
            assert gaps.max() < 1e-5
            assert drawn_at.tolist() == sorted(drawn_at.tolist())
            spans[len(drawn_at.unique())] += 1
            ages += (step - drawn_at).tolist()
        means.append(sum(ages) / len(ages))
    assert spans[2] > 0
    assert logged(run.trainer, "staleness/mean") == pytest.approx(means)
    assert max(logged(run.trainer, "sampling/raw_importance_sampling_ratio/max")) > 1.1

    (step, batch), total = watcher.batches[-2], 0
    policy, count = watcher.policies[step], batch["completion_mask"].sum()
    for (prompt, tokens, drawn), advantage in zip(rows_of(batch), batch["advantages"], strict=True):
        logits = policy(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        now = logits.log_softmax(-1)[range(len(tokens)), tokens]
        total += (advantage * (now.detach() - drawn).exp().clamp(max=1.05) * now).sum() / count
    total.backward()
    for before, after in zip(policy.parameters(), watcher.policies[step + 1].parameters(), strict=True):
        torch.testing.assert_close(after, before + 0.5 * before.grad, atol=1e-5, rtol=0)


def test_a_slow_group_is_overtaken_and_evaluation_changes_nothing(tmp_path):
    plain = Run(tmp_path, shuffle_dataset=False).train()
    assert plain.prompts() != sorted(plain.prompts(), key=list(rows(30)["prompt"]).index)
    assert max(logged(plain.trainer, "staleness/unfinished_groups")) > 0
    evaluated = Run(tmp_path, shuffle_dataset=False, eval_strategy="steps", eval_steps=2).train()
    assert evaluated.prompts() == plain.prompts()
    assert max(logged(evaluated.trainer, f"eval_{GAP}")) < 1e-4


def test_many_slow_groups_at_the_start_do_not_pass_the_limit_while_quick_ones_keep_coming(tmp_path):
    data = rows(30)
    slow = {tuple(tiny_tokenizer()(prompt)["input_ids"]) for prompt in data["prompt"][3:9]}
    run = Run(tmp_path, data, shuffle_dataset=False, max_steps=8, generation_kwargs={"ignore_eos": True})
    run.trainer.vllm_generation.rows = lambda prompts, *_: [
        Prompt(ids, max_tokens=40 if tuple(ids) in slow else 1) for ids in prompts
    ]
    trained_at = {prompt: step for step, prompt, _ in run.train().groups}
    assert max(trained_at[prompt] for prompt in data["prompt"][3:9]) == 3
    assert max(logged(run.trainer, "staleness/max")) == 3


def test_dynamic_sampling_replaces_flat_groups_and_every_prompt_of_the_data_is_still_scored(tmp_path):
    def reward(completion_ids, prompts):
        return [score * (len(prompt) % 3 > 0) for score, prompt in zip(low_ids(completion_ids), prompts, strict=True)]

    run = Run(tmp_path, reward=reward, dynamic_sampling=8, stream_rewards=True, max_steps=4).train()
    first_rounds = [prompt for step in range(4) for _, prompt, _ in [one for one in run.groups if one[0] == step][:3]]
    assert Counter(first_rounds) == Counter(prompt for batch in on_policy_prompts(run.trainer, 4) for prompt in batch)
    assert sum(logged(run.trainer, "dynamic_sampling/extra_rounds")) > 0
    assert logged(run.trainer, "frac_reward_zero_std") == [0] * 4
    assert 0 < max(logged(run.trainer, "staleness/max")) <= 3


@pytest.mark.cpu
def test_on_the_engine_it_trains_evaluates_resumes_and_still_notices_old_weights(tmp_path, monkeypatch):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "top_p": 0.9}
    run = Run(tmp_path, model=tiny_model(), decoder="engine", max_steps=5, **settings).train()
    whole, sampler = run.groups, run.trainer.sampler
    assert Counter(run.prompts()) == Counter(prompt for batch in on_policy_prompts(run.trainer, 5) for prompt in batch)
    assert sampler.stats.decoder == "engine"
    assert max(logged(run.trainer, "rollout/logprob_gap") + logged(run.trainer, f"eval_{GAP}")) < 1e-3
    assert max(logged(run.trainer, GAP)) > 0.1
    run.groups = []
    assert Counter(run.train(tmp_path / "checkpoint-2").prompts()) == Counter(one for at, one, _ in whole if at >= 2)

    monkeypatch.setattr(sampler._core.backend, "load_weights", partial(setattr, sampler._core.backend, "version"))
    with sampler, pytest.raises(LogprobsDiffer):
        run.train()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, Run(folder, max_steps=4, save_strategy="steps", save_steps=1).train()


def test_a_finished_run_leaves_no_group_and_can_go_on_either_way(tmp_path, saved):
    folder, first = saved
    assert not list((folder / "checkpoint-4").glob("open_groups*"))
    for limit in (0, 3):
        longer = Run(tmp_path, max_staleness=limit).train(folder / "checkpoint-4")
        expected = Counter(prompt for batch in on_policy_prompts(longer.trainer, 6) for prompt in batch)
        assert Counter(first.prompts() + longer.prompts()) == expected


def test_groups_saved_under_other_sampling_settings_start_again(tmp_path, saved, caplog):
    folder, first = saved
    resumed = Run(tmp_path, max_steps=4, max_completion_length=3).train(folder / "checkpoint-2")
    assert Counter(resumed.prompts()) == Counter(prompt for step, prompt, _ in first.groups if step >= 2)
    assert max(logged(resumed.trainer, "completions/max_length")[2:]) == 3
    assert caplog.text.count("sampled again from their start") == 1


def test_checkpoints_that_will_lack_the_open_groups_are_warned_of(tmp_path, caplog):
    for limit in (0, 3):
        Run(tmp_path, max_staleness=limit, save_only_model=True)
        assert ("With `save_only_model`" in caplog.text) == bool(limit)


def test_each_row_keeps_its_own_constraint_however_late_it_is_trained_on(tmp_path):
    patterns = dict(zip(rows(30)["prompt"], ["[a-c]{30}", "[0-9]{2}", "x{9}"] * 10, strict=True))
    data = rows(30).map(lambda row: {"rule": json.dumps({"regex": patterns[row["prompt"]]})})
    run = Run(tmp_path, data, options={"eval_dataset": None}, constraint_column="rule", generation_kwargs=None).train()
    for _, prompt, group in run.groups:
        texts = run.trainer.processing_class.batch_decode(group, skip_special_tokens=True)
        assert all(re.fullmatch(patterns[prompt], text) for text in texts)
    assert max(logged(run.trainer, "staleness/unfinished_groups")) > 0


def test_a_resume_that_would_lose_prompts_is_refused_unless_the_data_starts_again(tmp_path, saved):
    checkpoint = Path(shutil.copytree(saved[0] / "checkpoint-2", tmp_path / "checkpoint-2"))
    with pytest.raises(ValueError, match="`max_staleness` was 3, and now it is 0"):
        Run(tmp_path, max_staleness=0).train(checkpoint)
    file = checkpoint / "open_groups_0.pt"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"open_groups_0\.pt should hold .* cannot be read"):
        Run(tmp_path).train(checkpoint)
    anew = Run(tmp_path, max_steps=3, ignore_data_skip=True).train(checkpoint)
    assert sorted(anew.prompts()) == sorted(on_policy_prompts(anew.trainer, 1)[0])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_staleness": -1}, "whole number"),
        ({"max_staleness": True}, "whole number"),
        ({"max_staleness": 65}, "limit is 64"),
        ({"vllm_mode": "server"}, "vllm_mode"),
        ({"vllm_tensor_parallel_size": 2}, "vllm_tensor_parallel_size"),
        ({"vllm_importance_sampling_correction": False}, "vllm_importance_sampling_correction"),
        ({"vllm_importance_sampling_mode": "sequence_mask"}, "vllm_importance_sampling_mode"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"generation_kwargs": {"presence_penalty": 0.5}}, "presence_penalty"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "whole number of optimizer steps"),
        ({"num_iterations": 4}, "lasts 4 optimizer steps"),
    ],
)
def test_settings_that_it_cannot_serve_are_refused_by_name(tmp_path, settings, named):
    with pytest.raises(ValueError, match=f"`max_staleness`.*{named}"):
        arguments(tmp_path, **{"max_staleness": 3} | settings)


def test_trainers_that_it_cannot_serve_are_refused_by_name(tmp_path):
    class Preparing(GRPOTrainer):
        def _prepare_inputs(self, batch):
            return super()._prepare_inputs(batch)

    class Rewriting(GRPOTrainer):
        def _generate(self, prompts):
            return super()._generate([prompt + "?" for prompt in prompts])

    def train(kind=GRPOTrainer, options=None, **settings):
        args = arguments(tmp_path, max_staleness=1, decoder="transformers", max_steps=1, **settings)
        kind(tiny_model(**SMALL), low_ids, args, prompts(), None, tiny_tokenizer(), **options or {}).train()

    for named, case in {
        "rollout_func": {"options": {"rollout_func": print}},
        "cache_implementation": {"cache_implementation": "static"},
        "_prepare_inputs": {"kind": Preparing},
        "changed the prompts": {"kind": Rewriting},
    }.items():
        with pytest.raises(ValueError, match=f"`max_staleness` cannot be honoured.*{named}"):
            train(**case)


def test_a_subclass_that_rewrites_its_rows_is_followed(tmp_path):
    class Hinting(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            for row in inputs:
                row["prompt"] += "?"
            return super()._generate_and_score_completions(inputs)

    class Fast(GRPOTrainer, Hinting): ...

    args = arguments(tmp_path, max_staleness=1, decoder="transformers", max_steps=2)
    trainer = Fast(tiny_model(**SMALL), low_ids, args, prompts(), None, tiny_tokenizer())
    trainer.train()
    assert [prompt.count("?") for prompt in trainer._logs["prompt"]] == [1] * 8


def test_the_same_trainer_resumes_after_it_stopped_in_the_middle_of_a_batch(tmp_path):
    settings = {"num_iterations": 2, "max_steps": 3, "max_completion_length": 4}
    run = Run(tmp_path, save_strategy="steps", save_steps=2, **settings).train()
    whole, run.groups = run.groups, []
    assert run.train(tmp_path / "checkpoint-2").groups == [group for group in whole if group[0] >= 2] != []
