"""Scoring each token over the support that it was drawn from."""

from functools import partial

import numpy as np
import pytest
import torch
from trl.trainer.utils import add_fused_lm_head, pad

from rollout.support import Support
from tests.models import PAD, random_prompt, tiny_model
from tests.parity import Gradients, run, with_lora, worst_error
from tests.training import GAP, build_trainer, logged
from trainers import scoring
from trainers.scoring import RowSupports, SupportScorer

LENGTHS = (7, 2, 5)


def batch_with_supports():
    """Ragged rows behind prompts of four tokens. The second token of each is a tool's, and so has no support."""
    rng = np.random.default_rng(0)
    rows = [random_prompt(4 + length) for length in LENGTHS]
    sets = [[np.union1d(rng.choice(260, rng.integers(0, 90)), token) for token in row[4:]] for row in rows]
    draws = np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
    support = Support.from_ids([ids for row in sets for ids in row])
    for row, numbers in zip(sets, draws, strict=True):
        row[1], numbers[1] = np.arange(260), -1
    ids = pad([torch.tensor(row) for row in rows], padding_value=PAD)
    labels = ids.masked_fill(ids == PAD, -100)
    labels[:, :4] = -100
    dense = pad([pad([torch.tensor(ids) for ids in row], padding_value=-1) for row in sets], padding_value=-1)
    return {"input_ids": ids, "attention_mask": ids != PAD, "labels": labels}, RowSupports(support, draws), dense


def score(model, call, inputs, support_ids):
    model.zero_grad()
    support_ids = torch.nn.functional.pad(support_ids, (0, 0, 4, 0), value=-1)
    output = call(**inputs, support_ids=support_ids, fused_lm_head=True)
    weights = torch.randn(2, *output.log_probs.shape, generator=torch.Generator().manual_seed(0))
    (output.log_probs * weights[0] + output.entropy * weights[1]).sum().backward()
    return output, {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("gemma2", {"final_logit_softcapping": 3.0}), ("phi", {"tie_word_embeddings": False})],
    ids=["tied", "softcap", "bias"],
)
def test_values_and_gradients_match_trls_dense_sets(monkeypatch, family, overrides):
    monkeypatch.setattr(scoring, "_CHUNK_LOGITS", 4 * 260)
    model = tiny_model(family, **overrides)
    add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    inputs, supports, dense = batch_with_supports()
    expected, expected_gradients = score(model, model, inputs, dense)
    scorer = SupportScorer(model, supports, temperature=0.7, in_float32=False)
    found, gradients = score(model, scorer, inputs, supports.draws_of(torch.arange(3), max(LENGTHS)))
    torch.testing.assert_close(found.log_probs, expected.log_probs)
    torch.testing.assert_close(found.entropy, expected.entropy)
    assert worst_error([gradients], [expected_gradients]) < 1e-4


def test_a_forced_token_has_no_entropy_and_no_gradient_under_a_constraint():
    model, (inputs, _, _) = tiny_model(), batch_with_supports()
    add_fused_lm_head(model)
    only = [np.array([token]) for token in inputs["labels"][inputs["labels"] >= 0].tolist()]
    draws = np.split(np.arange(len(only)), np.cumsum(LENGTHS)[:-1])
    supports = RowSupports(Support.from_ids(only), draws, constrained=True)
    scorer = SupportScorer(model, supports, temperature=1.0, in_float32=False)
    output, gradients = score(model, scorer, inputs, supports.draws_of(torch.arange(3), max(LENGTHS)))
    assert not output.log_probs.any()
    assert not output.entropy.any()
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.8},
        {"top_p": 0.8, "beta": 0.1, "gradient_checkpointing": True},
        {"top_k": 20, "temperature": 0.7, "beta": 0.1, "model": lambda: with_lora(tiny_model())},
    ],
    ids=",".join,
)
def test_filtered_sampling_is_scored_without_bias_packed_or_not(tmp_path, settings):
    train = partial(
        run, tmp_path, trainer_options={"rollout_func": None}, vllm_importance_sampling_correction=True, **settings
    )
    packed, padded = train(), train(share_prompts=False)
    assert max(logged(packed, GAP) + logged(padded, GAP)) < 1e-3
    assert min(logged(packed, "step/prompt_tokens_saved")) > 0.3
    assert worst_error(packed.gradients, padded.gradients) < 1e-4


def test_the_trainers_loss_matches_trls_over_dense_sets(tmp_path):
    """Without a sampler the scoring call hands TRL's own head the dense sets, as it does in server mode."""
    trainer = build_trainer(tmp_path, decoder="transformers", top_p=0.8)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    support, draws, _ = trainer.vllm_generation.supports["train"]
    sets = [pad([torch.tensor(support[draw]) for draw in row], padding_value=-1) for row in draws]
    dense = batch | {"sampling_mask": pad(sets, padding_value=-1, pad_to_multiple_of=trainer.pad_to_multiple_of)}

    def gradients(inputs):
        trainer.model.zero_grad()
        trainer.compute_loss(trainer.model, inputs).backward()
        (recorder := Gradients()).on_pre_optimizer_step(None, None, None, trainer.model)
        return recorder.steps

    ours = gradients(batch)
    trainer.sampler = None
    packed = gradients(dense)
    trainer._packs = False
    assert worst_error(ours + packed, gradients(dense) * 2) < 1e-4
