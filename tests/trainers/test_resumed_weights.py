"""A checkpoint gives back every trained weight, also of a family that is saved under other names than it has."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers.families import family_model
from tests.helpers.models import randomise
from tests.helpers.training import at, build_trainer
from trainers.checkpoints import weights

RENAMED = ["qwen3_moe", "qwen3_5_moe_text", "mixtral", "granitemoe", "qwen2_5_vl", "gemma3"]


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train(folder, model, resume=None, **settings):
    """Returns the trainer, and the weights after each step."""
    steps = {}
    noting = at(["on_step_end"], lambda: steps.update({trainer.state.global_step: copy_of(model)}))
    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    trainer = build_trainer(folder, model, trainer_options={"callbacks": [noting]}, **saving | settings)
    with trainer.sampler:
        trainer.train(resume_from_checkpoint=resume)
    return trainer, steps


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_5_vl"])
def test_a_resumed_run_ends_with_the_unbroken_runs_weights(tmp_path, family):
    _, whole = train(tmp_path / "whole", family_model(family))
    _, resumed = train(tmp_path / "resumed", family_model(family), tmp_path / "whole/checkpoint-1")
    torch.testing.assert_close(resumed[2], whole[2], rtol=0, atol=0)


def test_the_best_model_is_that_of_its_step(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "eval_num_tokens"}
    model = family_model("mixtral")
    trainer, steps = train(tmp_path, model, load_best_model_at_end=True, greater_is_better=False, **best)
    assert trainer.state.best_global_step == 1
    torch.testing.assert_close(model.state_dict(), steps[1], rtol=0, atol=0)


@pytest.mark.parametrize("family", RENAMED)
def test_shards_of_mixed_types_load_exactly_with_what_the_user_has_added(tmp_path, family):
    def made(seed):
        model = randomise(family_model(family), seed).bfloat16()
        model.value_head = torch.nn.Linear(4, 1)
        [*model.parameters()][3].data = torch.randn([*model.parameters()][3].shape)
        return model

    (saved := made(1)).save_pretrained(tmp_path, max_shard_size="100KB")
    model = made(2)
    assert weights.is_in_published_form(model, tmp_path)
    weights.load_published_form(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_checkpoint_that_lacks_a_trained_weight_is_refused(tmp_path, family):
    train(tmp_path, family_model(family), max_steps=1)
    tensors = load_file(file := tmp_path / "checkpoint-1/model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, file, {"format": "pt"})
    (tmp_path / "checkpoint-1/contents.json").unlink()
    with pytest.raises(ValueError, match=r"lacks weights that this model trains: model\.norm\.weight\."):
        train(tmp_path, family_model(family), tmp_path / "checkpoint-1")
