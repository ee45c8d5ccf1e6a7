"""Scoring each token over the support that it was drawn from."""

from functools import partial

import numpy as np
import pytest
import torch
import trl
from trl.trainer.utils import add_fused_lm_head, pad

from tests.helpers.compiling import compile_with
from tests.helpers.models import PAD, random_prompt, tiny_model
from tests.helpers.parity import Gradients, run, with_lora, worst_error
from tests.helpers.training import GAP, RATIO, build_trainer, logged
from trainers import PackedScorer
from trainers.compat.head import FusedHead
from trainers.generation.sampling_masks import DenseMasks
from trainers.packed import head
from trainers.packed.compiler import Compiler
from trainers.packed.scoring import Scoring

LENGTHS = (7, 2, 5)


def batch_with_supports():
    """Ragged rows behind prompts of four tokens. The second token of each is a tool's, and so could be any."""
    rng = np.random.default_rng(0)
    rows = [random_prompt(4 + length) for length in LENGTHS]
    sets = [[np.union1d(rng.choice(260, rng.integers(0, 90)), token) for token in row[4:]] for row in rows]
    for row in sets:
        row[1] = np.arange(260)
    ids = pad([torch.tensor(row) for row in rows], padding_value=PAD)
    labels = ids.masked_fill(ids == PAD, -100)
    labels[:, :4] = -100
    dense = pad([pad([torch.tensor(ids) for ids in row], padding_value=-1) for row in sets], padding_value=-1)
    return {"input_ids": ids, "attention_mask": ids != PAD, "labels": labels}, dense


def score(model, call, inputs, support_ids):
    model.zero_grad()
    if support_ids is not None:
        inputs = inputs | {"support_ids": torch.nn.functional.pad(support_ids, (0, 0, 4, 0), value=-1)}
    output = call(**inputs, fused_lm_head=True)
    found = torch.stack([output.log_probs[:, -max(LENGTHS) :], output.entropy[:, -max(LENGTHS) :]])
    (found * torch.randn(found.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    return found, {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def unpacked_scorer(model, temperature, constrained=False):
    def score(inputs, is_scored, sampling_mask):
        support = None if sampling_mask is None else DenseMasks(260).find(sampling_mask, is_scored)
        scoring = Scoring(temperature, support, constrained)
        return PackedScorer(model).score(model, None, inputs, is_scored, scoring)

    return FusedHead(model, max(LENGTHS), score)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("phi", {"tie_word_embeddings": False}),
        ("granite", {"logits_scaling": 2.0}),
        ("cohere", {"logit_scale": 0.5}),
    ],
    ids=["tied", "softcap", "bias", "divided", "multiplied"],
)
def test_values_and_gradients_match_trls_dense_sets(monkeypatch, family, overrides):
    monkeypatch.setattr(head, "EAGER_CHUNK_LOGITS", 4 * 260)
    model = tiny_model(family, **overrides)
    add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    inputs, dense = batch_with_supports()
    expected, expected_gradients = score(model, model, inputs, dense)
    found, gradients = score(model, unpacked_scorer(model, 0.7), inputs, dense)
    torch.testing.assert_close(found, expected)
    assert worst_error([gradients], [expected_gradients]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "phi"], ids=["tied", "bias"])
def test_a_backward_pass_over_slices_of_the_vocabulary_gives_trls_gradients(monkeypatch, family):
    monkeypatch.setattr(head, "EAGER_CHUNK_LOGITS", 4 * 260)
    monkeypatch.setattr(head, "_WORDS", 100)
    model, (inputs, _) = tiny_model(family, tie_word_embeddings=family == "llama"), batch_with_supports()
    add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    _, expected = score(model, model, inputs, None)
    widths, logits = set(), head._logits
    monkeypatch.setattr(head, "_logits", lambda *inputs: widths.add(len(inputs[1])) or logits(*inputs))
    _, found = score(model, unpacked_scorer(model, 0.7), inputs, None)
    assert widths == {260, 100, 60}
    assert worst_error([found], [expected]) < 1e-4


def test_kept_logits_have_their_gradient_though_compiling_fails(monkeypatch):
    def gradient(is_on):
        hidden = torch.ones(9, 8, requires_grad=True)
        output = head.Head(head.Distribution(1, None, 1, False), torch.arange(9), None, True, Compiler("it", is_on))
        return torch.autograd.grad(output(hidden, weight, None).sum(), hidden)[0]

    monkeypatch.setattr(head, "EAGER_CHUNK_LOGITS", 4 * 260)
    compile_with(monkeypatch, lambda *_: 1 / 0)
    weight = torch.randn(260, 8)
    torch.testing.assert_close(gradient(True), gradient(False))


def test_a_forced_token_has_no_entropy_and_no_gradient_under_a_constraint():
    model, (inputs, _) = tiny_model(), batch_with_supports()
    found, gradients = score(model, unpacked_scorer(model, 1.0, True), inputs, inputs["input_ids"][:, 4:, None])
    assert not found.any()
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
    """Those are what a vLLM server gives."""
    trainer = build_trainer(tmp_path, decoder="transformers", top_p=0.8, **RATIO)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    supports = [draw.completion.support for draw in trainer.vllm_generation.rollout.draws]
    sets = [pad([torch.tensor(ids) for ids in support], padding_value=-1) for support in supports]
    dense = batch | {"sampling_mask": pad(sets, padding_value=-1, pad_to_multiple_of=trainer.pad_to_multiple_of)}

    def gradients(inputs):
        trainer.model.zero_grad()
        trainer.compute_loss(trainer.model, inputs).backward()
        (recorder := Gradients()).on_pre_optimizer_step(None, None, None, trainer.model)
        return recorder.steps

    ours = gradients(batch)
    trainer._update._masks = DenseMasks(0)
    packed = gradients(dense)
    trainer._get_per_token_logps_and_entropies = partial(trl.GRPOTrainer._get_per_token_logps_and_entropies, trainer)
    assert worst_error(ours + packed, gradients(dense) * 2) < 1e-4
