"""The quick walks of a model, against PyTorch's own."""

from rollout.model.modules import modules_of, parameters_of
from rollout.model.policy import Policy
from tests.helpers.families import family_model
from tests.helpers.parity import with_lora


def test_they_give_what_pytorch_gives_with_shared_and_missing_parts():
    model = with_lora(family_model("qwen3_vl"))
    model.again = model.base_model.model.model.visual
    model.register_module("missing", None)
    assert modules_of(model) == list(model.modules())
    assert list(map(id, parameters_of(model))) == list(map(id, model.parameters()))


def test_evaluating_leaves_each_module_in_its_own_mode():
    model = with_lora(family_model("llama"), lora_dropout=0.1).train()
    model.base_model.model.model.layers[0].eval()
    before = [module.training for module in model.modules()]
    with Policy(model).evaluating():
        assert not any(module.training for module in model.modules())
    assert [module.training for module in model.modules()] == before
