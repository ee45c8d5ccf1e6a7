"""What users do to TRL's trainer and to their models has the same effect here."""

import copy
from contextlib import nullcontext
from functools import partial, wraps

import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model
from trl.experimental.gmpo import GMPOConfig, GMPOTrainer
from trl.trainer.utils import add_fused_lm_head

from tests.helpers.compiling import compile_with
from tests.helpers.families import family_model
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.parity import assert_same_training, by_row, compare, half_flat, is_packed, run, scripted, worst_error
from tests.helpers.same_loss import train_both
from tests.helpers.training import GAP, RATIO, arguments, at, build_trainer, logged, low_ids, prompts, recorder
from trainers import GRPOConfig, GRPOTrainer

MASKED = {"top_p": 0.8, "decoder": "transformers", "gradient_accumulation_steps": 2, **RATIO}


def subclassed(folder, mixin, **settings):
    kind = type("Mine", (mixin, GRPOTrainer), {})
    return kind(tiny_model(), low_ids, arguments(folder, **settings), prompts(), None, tiny_tokenizer())


def adapted(**options):
    model = tiny_model()
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False, **options))


def with_copied_layer():
    model = tiny_model()
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    return model


@pytest.mark.parametrize(
    "model",
    [
        with_copied_layer,
        partial(adapted, layer_replication=[(0, 2), (1, 2)]),
        partial(adapted, modules_to_save=["self_attn"]),
    ],
    ids=["deepcopy", "layer_replication", "modules_to_save"],
)
def test_layers_with_a_config_of_their_own_are_packed_too(tmp_path, model):
    ours, _ = compare(tmp_path, model=model, gradient_checkpointing=True, room=(100, 1))
    assert is_packed(ours)


@pytest.mark.parametrize("place", ["model", "lm_head", "model.layers.0", "model.layers.1.mlp"])
def test_a_hook_added_during_training_acts_as_in_trl(tmp_path, monkeypatch, caplog, place):
    def halve(module, inputs, output):
        return type(output)(output.last_hidden_state / 2) if place == "model" else output / 2

    def prepare(trainer):
        module = trainer.model.get_submodule(place)
        trainer.add_callback(at(["on_step_end"], lambda: module.register_forward_hook(halve)))

    compile_with(monkeypatch, "eager")
    settings = {"prepare": prepare, "reward": by_row}
    ours = run(tmp_path, torch_compile=True, **settings)
    assert_same_training(ours, run(tmp_path, stock=True, **settings))
    assert is_packed(ours) == ("has a forward hook" not in caplog.text) == (place == "lm_head")


@pytest.mark.parametrize("where", ["on_substep_end", "training_step", "_compute_loss"])
def test_weights_edited_between_micro_batches_are_cast_again(tmp_path, where):
    def prepare(trainer):
        def edit():
            trainer.model.model.layers[0].mlp.up_proj.weight.data.neg_()  # which leaves its version as it was

        if where == "on_substep_end":
            return trainer.add_callback(at([where], edit))
        method = getattr(trainer, where)
        setattr(trainer, where, lambda *args: edit() or method(*args))

    train = partial(run, tmp_path, prepare=prepare, reward=by_row, max_steps=1, loss_type="bnpo")
    exact = train(stock=True).gradients
    errors = [worst_error(train(stock=stock, bf16=True).gradients, exact) for stock in (False, True)]
    assert errors[0] < 1.5 * errors[1]


class EditsMicroBatches:
    def training_step(self, model, inputs, num_items_in_batch):
        batch = self._prepare_inputs(inputs)
        batch["advantages"] = batch["advantages"].abs()
        self._step += 1
        self.accelerator.backward(loss := self.compute_loss(model, batch))
        return loss.detach()


def test_a_subclasss_own_training_step_gets_trls_micro_batches(tmp_path, capsys):
    assert_same_training(*train_both(tmp_path, subclass=(EditsMicroBatches, True), gradient_accumulation_steps=2))
    assert "because a subclass runs the training step" in capsys.readouterr().out


def test_a_patch_of_trls_class_counts_as_a_subclass(tmp_path, monkeypatch):
    real = trl.GRPOTrainer._compute_loss
    patch = wraps(real)(lambda self, model, inputs: real(self, model, inputs) * inputs["completion_mask"][0].sum())
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", patch)
    compare(tmp_path, reward=half_flat)


def test_a_reference_of_another_architecture_and_the_first_temperature_score(tmp_path):
    def prepare(trainer):
        add_fused_lm_head(reference := tiny_model("gemma2", seed=1))
        trainer.ref_model, trainer.args.temperature = reference, 0.5

    compare(tmp_path, beta=0.1, prepare=prepare)


class CopiesTrlsBatchMaking:
    def _generate_and_score_completions(self, inputs):
        with torch.no_grad():
            self.model.model.norm.weight.mul_(1.1)
        return trl.GRPOTrainer._generate_and_score_completions(self, inputs)


class SamplesTwice:
    def _generate_and_score_completions(self, inputs):
        first = super()._generate_and_score_completions(inputs)
        super()._generate_and_score_completions(inputs)
        return first


@pytest.mark.parametrize("mixin", [CopiesTrlsBatchMaking, SamplesTwice])
def test_each_row_keeps_its_sampling_masks_however_its_batch_is_made(tmp_path, mixin):
    trainer = subclassed(tmp_path, mixin, **MASKED)
    trainer.train()
    assert max(logged(trainer, GAP)) < 1e-3
    assert len(trainer._rollouts.masks._rows["train"]) == (32 if mixin is SamplesTwice else 16)


def test_an_old_row_whose_masks_are_gone_is_refused(tmp_path):
    class Replays:
        def _generate_and_score_completions(self, inputs):
            return vars(self).setdefault("first", super()._generate_and_score_completions(inputs))

    with pytest.raises(ValueError, match="earlier batch"):
        subclassed(tmp_path, Replays, **MASKED).train()


def test_a_subclass_listed_after_ours_builds_itself_as_it_would_alone(tmp_path):
    class Theirs(trl.GRPOTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.generation_config.max_new_tokens, ids = 2, torch.tensor([[5, 6, 7]])
            self.scored = self._get_per_token_logps_and_entropies(self.model, ids, torch.ones_like(ids), 2)[0]

    args = arguments(tmp_path, max_steps=1, decoder="transformers")
    trainer = type("Mine", (GRPOTrainer, Theirs), {})(tiny_model(), low_ids, args, prompts(), None, tiny_tokenizer())
    trainer.train()
    assert logged(trainer, "completions/max_length") == [2]
    assert trainer.scored.shape == (1, 2)


def test_a_subclass_makes_its_own_default_config(tmp_path, monkeypatch):
    monkeypatch.setattr("trl.experimental.gmpo.gmpo_trainer.GMPOConfig", lambda _: arguments(tmp_path, GMPOConfig))
    options = {"train_dataset": prompts(), "processing_class": tiny_tokenizer(), "rollout_func": scripted()}
    trainer = type("Mine", (GRPOTrainer, GMPOTrainer), {})(tiny_model(), low_ids, **options)
    trainer.sampler.close()
    assert isinstance(trainer.args, GMPOConfig)
    assert not isinstance(trainer.args, GRPOConfig)


@pytest.mark.parametrize(
    ("change", "warning"),
    [({"do_sample": False}, None), ({"min_new_tokens": 3}, "TRL's own"), ({"temperature": 0.5}, "have changed")],
    ids=str,
)
def test_a_callback_may_change_the_generation_config(tmp_path, caplog, change, warning):
    seen = []
    trainer = build_trainer(tmp_path, reward=recorder(seen), max_steps=2, decoder="transformers", **RATIO)
    trainer.add_callback(at(["on_step_end"], lambda: vars(trainer.generation_config).update(change)))
    trainer.train()
    assert (len({tuple(ids) for ids in seen[1]}) <= 2) == (warning is None)
    assert not warning or caplog.text.count(warning) == 1


@pytest.mark.parametrize("does", ["samples twice", "reorders"])
def test_a_subclass_never_gives_a_row_another_rows_constraint(tmp_path, does):
    class Behind(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(inputs[::-1] if does == "reorders" else inputs)

    class Mine(GRPOTrainer, Behind):
        def _generate(self, prompts):
            super()._generate(prompts)
            return super()._generate(prompts)

    def reward(completions, letter, completion_ids, **_):
        assert completions == [3 * one for one in letter]
        return low_ids(completion_ids)

    data = prompts(2).add_column("letter", ["x", "y"]).add_column("rule", ['{"regex": "xxx"}', '{"regex": "yyy"}'])
    args = arguments(tmp_path, decoder="transformers", constraint_column="rule", max_steps=2)
    with pytest.raises(ValueError, match="has reordered") if does == "reorders" else nullcontext():
        Mine(tiny_model(), reward, args, data, None, tiny_tokenizer()).train()


def test_an_auxiliary_loss_may_be_turned_on_after_the_constructor(tmp_path):
    def turn_on(trainer):
        trainer.aux_loss_enabled, trainer.router_aux_loss_coef = True, 0.1

    compare(tmp_path, model=lambda: family_model("qwen3_moe"), router_aux_loss_coef=0.0, prepare=turn_on, max_steps=1)
