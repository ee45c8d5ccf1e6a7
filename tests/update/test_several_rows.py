"""Episodes of several rows from a `rollout_func`, against one plain forward pass for each row."""

from functools import partial

import numpy as np
import pytest
import torch
import trl

from rollout import Prompt
from tests.helpers.families import family_model
from tests.helpers.models import EOS, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.parity import by_row, is_packed, run, worst_error
from tests.helpers.several_rows import episode_rows, plain_gradient, rewriting
from tests.helpers.training import RATIO, arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOTrainer
from trainers.packed.branches import fold, unfold
from trainers.packed.packing import Rows, pack

CASES = {
    "packed": (tiny_model, {}),
    "a mean for each episode, and a reference": (tiny_model, {"loss_type": "grpo", "beta": 0.1}),
    "old logprobs": (tiny_model, {"num_iterations": 2}),
    "not packed": (tiny_model, {"share_prompts": "false", "loss_type": "grpo", "beta": 0.1}),
    "sliding windows": (partial(family_model, "gemma3_text"), {}),
    "recurrent": (partial(family_model, "qwen3_5_text"), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_plain_rows_with_their_episodes_advantage(tmp_path, case):
    (model, settings), episodes, given = CASES[case], [], []

    def reward(prompts, completion_ids, **_):
        given[:] = completion_ids
        return by_row(prompts)

    options = {"max_steps": 1, "per_device_train_batch_size": 4, "use_bias_correction_kl": True}
    trainer = run(tmp_path, model, rollout=rewriting(episodes), reward=reward, **options | settings)
    terms = settings.get("loss_type", "dapo"), trainer.ref_model, settings.get("beta", 0)
    assert worst_error(trainer.gradients, plain_gradient(model(), episodes, by_row(episodes), *terms)) < 1e-4
    assert is_packed(trainer) == (case != "not packed")
    assert given == [[token for _, ids, _ in rows for token in ids] for rows in episodes]
    assert logged(trainer, "completions/mean_length") == [sum(sum(row[2]) for rows in episodes for row in rows) / 8]


def test_the_auxiliary_loss_counts_each_plain_rows_tokens(tmp_path):
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "router_aux_loss_coef": 0.1, "reward": by_row}
    packed, plain = (
        run(tmp_path, partial(family_model, "qwen3_moe"), rollout=rewriting([]), share_prompts=shares, **settings)
        for shares in ("auto", "false")
    )
    assert is_packed(packed)
    assert logged(packed, "aux_loss") == pytest.approx(logged(plain, "aux_loss"))
    assert worst_error(packed.gradients, plain.gradients) < 1e-4


def test_a_packed_token_stands_for_each_row_that_holds_it_and_a_mark_for_none():
    folded, _ = fold([[5, 6, 7], [5, 6, 8]], [[11, 12], [13, 14]], is_recurrent=False)
    packed = pack(Rows.padding([[5, 6, 7]], [folded]), torch.device("cpu"), counts_copies=True)
    assert packed.ids.tolist() == [[5, 6, 7, 11, 12, 0, 8, 13, 14]]
    assert packed.copies.tolist() == [2, 2, 1, 1, 1, 0, 1, 1, 1]


def test_a_row_that_is_cut_or_that_begins_like_a_shorter_one_keeps_its_own_support(tmp_path):
    episodes = []

    def rollout(prompts, trainer):
        for text in prompts:
            short, cut, whole = trainer.sampler.generate([Prompt(text, max_tokens=1), text, text])
            kept = [(cut, 2), (whole, 24), (short, 1)]
            episodes.append(
                [(one.prompt_token_ids, one.token_ids[:n], one.support[:n], one.logprobs[:n]) for one, n in kept]
            )
        columns = {"prompt_ids": 0, "completion_ids": 1, "logprobs": 3}
        return {name: [[row[at] for row in rows] for rows in episodes] for name, at in columns.items()}

    settings = {"top_k": 2, "vllm_importance_sampling_mode": "token_truncate", "per_device_train_batch_size": 4}
    trainer = run(tmp_path, rollout=rollout, reward=by_row, max_steps=1, max_completion_length=24, **settings, **RATIO)
    rows = [[(prompt, ids, [1] * len(ids), support) for prompt, ids, support, _ in rows] for rows in episodes]
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), rows, by_row(rows))) < 1e-4
    assert logged(trainer, "rollout/unchecked_rows") == [0]


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_folding_keeps_every_context(is_recurrent):
    episodes = [episode_rows(random_prompt(1 + seed % 120, seed), seed) for seed in range(300)]
    folded = [fold(*list(zip(*rows, strict=True))[:2], is_recurrent)[0] for rows in episodes]
    padded = Rows.padding([rows[0][0] for rows in episodes], folded)
    contexts, completions, _ = unfold(padded.ids, padded.mask, padded.width)
    whole = [[*context, *ids] for context, ids in zip(contexts, completions, strict=True)]
    assert whole == [prompt + ids for rows in episodes for prompt, ids, _ in rows]
    assert -100 not in padded.ids  # which TRL's scoring takes for padding


def test_a_prefix_that_rows_share_runs_once():
    prompt, history = random_prompt(100), random_prompt(200)
    contexts = [prompt, [*prompt, 5, *history], [*prompt, 5, *history, 9, 9], [*prompt[:50], 1]]
    folded, _ = fold(contexts, [[5, 6], [7, 8], [7, 8], [7, 8]], is_recurrent=False)
    packed = pack(Rows.padding([prompt] * 4, [folded] * 4), torch.device("cpu"))
    assert packed.ids.size(1) == 99 + 4 * (2 + 203 + 5 + 4)
    # The kernels for Hopper take a prefix as one stretch of the packed row, so here they must step aside.
    assert any(np.diff(keys[:-4]).max(initial=1) > 1 for keys in packed.segments.host_keys)
    assert packed.segments.window
    assert not pack(Rows.padding([prompt] * 2, [[5, 6], [7]]), torch.device("cpu")).segments.window


@pytest.mark.parametrize("share_prompts", ["auto", "false"])
def test_an_episode_whose_last_row_is_cut_short_is_masked_whole(tmp_path, share_prompts):
    def rollout(prompts, _):
        completions = [[[7, 8], [9, EOS if at == 1 else 10]] for at in range(len(prompts))]
        return {"prompt_ids": [[[5, 6], [5]]] * len(prompts), "completion_ids": completions, "logprobs": None}

    settings = {"mask_truncated_completions": True, "share_prompts": share_prompts, "per_device_train_batch_size": 4}
    trainer = run(tmp_path, rollout=rollout, reward=by_row, max_steps=1, **settings)
    episodes = [[([5, 6], [7, 8], [1, 1]), ([5], [9, EOS], [1, 1])] * (at == 1) for at in range(8)]
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), episodes, by_row(episodes))) < 1e-4


def test_rows_that_do_not_fit_together_are_refused_by_name(tmp_path):
    good = {"prompt_ids": [[[5], [6]]] * 8, "completion_ids": [[[7], [8, 9]]] * 8, "logprobs": None}
    trainer = build_trainer(tmp_path, decoder="transformers", trainer_options={"rollout_func": lambda *_: output})
    for change, problem in [
        ({"prompt_ids": [[5, 6]] * 8}, "episode 0 .* `prompt_ids` must be a list of as many lists"),
        ({"prompt_ids": [[[5], []]] * 8}, "row 1 needs a prompt"),
        ({"env_mask": [[[1], [1]]] * 8}, "row 1 has 2 tokens, but 1 in `env_mask`"),
        ({"logprobs": [[[0.0], [0.0, 0.0]]] * 7}, "7 `logprobs` for 8 episodes"),
    ]:
        output = good | change
        with pytest.raises(ValueError, match=problem):
            trainer.train()

    class Scoring(trl.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, model, ids, *_, **__):
            return model(ids)

    class Fast(GRPOTrainer, Scoring): ...

    args = arguments(tmp_path, decoder="transformers")
    with pytest.raises(ValueError, match=r"several rows.*a subclass overrides"):
        Fast(tiny_model(), low_ids, args, prompts(), None, tiny_tokenizer(), rollout_func=lambda *_: good).train()
