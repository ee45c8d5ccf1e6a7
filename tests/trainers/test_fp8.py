"""Training in FP8."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from trl.trainer.utils import create_model_from_path

from rollout.model import fp8, rounding
from rollout.model.fp8_base import quantize_base
from rollout.model.policy import Policy
from tests.helpers import rloo
from tests.helpers.adapters import ON_EXPERTS
from tests.helpers.compiling import compile_with
from tests.helpers.families import family_model
from tests.helpers.launching import save_tiny_model
from tests.helpers.models import DEVICE, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.parity import with_lora, worst_error
from tests.helpers.resident import allow_resident
from tests.helpers.scoring import joined, plain_gradients, ragged, scorer_gradients
from tests.helpers.training import GAP, arguments, build_trainer, logged
from trainers import PackedScorer
from trainers.packed import check
from trainers.packed.four_bit import expanded_bytes
from trainers.setup.fp8 import RECORD, recorded_quantization, warn_of_other_base
from trainers.setup.model_settings import ModelSettings
from trainers.setup.settings import translate

pytestmark = pytest.mark.cpu
SMALL = {"max_steps": 2, "pad_to_multiple_of": 4, "engine_kwargs": {"kv_cache_memory_bytes": 1 << 22}}
train_in = partial(build_trainer, **SMALL)


@pytest.fixture(autouse=True)
def _resident(monkeypatch):
    allow_resident(monkeypatch)


def lora():
    return {"peft_config": LoraConfig(r=4, target_modules="all-linear")}


def test_packed_and_compiled_passes_have_the_fp8_models_own_gradient(monkeypatch):
    def note(graph, _):
        graphs.append(graph.graph)
        return graph

    graphs, model, rows = [], with_lora(tiny_model("qwen2", num_hidden_layers=1)).train(), ragged(groups=1)
    exact, _ = plain_gradients(model, rows)
    quantize_base(Policy(model), DEVICE)
    own, _ = plain_gradients(model, rows)
    packed, _ = scorer_gradients(model, PackedScorer(model), rows)
    # A shared prompt's gradients are summed before they are rounded, so the two differ by that rounding.
    assert torch.cosine_similarity(joined(packed), joined(own), 0) > 0.998
    assert 0.95 < torch.cosine_similarity(joined(packed), joined(exact), 0) < 0.998

    torch._dynamo.reset()
    compile_with(monkeypatch, aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition))
    scorer = PackedScorer(model, compile=True)
    scorer.head_compiler.is_on = False
    assert worst_error([scorer_gradients(model, scorer, rows)[0]], [packed]) < 0.02
    saved = [one for one in graphs[-2].output_node().args[0] if one is not None and "val" in one.meta]
    copies = [
        one for one in saved if getattr(one.meta["val"], "dtype", None) == torch.uint8 and one.op != "placeholder"
    ]
    assert not copies, "a transposed weight must not last until the backward pass"


def test_a_deep_model_is_packed_though_fp8_rounds_more_than_bf16_may():
    """Two right passes over a 7B model differed by 0.26 a token, and its update took three times as long unpacked."""
    model = with_lora(tiny_model("qwen2", num_hidden_layers=6)).to(DEVICE).eval()
    quantize_base(policy := Policy(model), DEVICE)
    trial = check.text_trial(policy, random_prompt(70))

    def scored(ids):
        logits = model(ids, trial.mask).logits[:, -trial.width - 1 : -1]
        return logits.log_softmax(-1).gather(2, ids[:, -trial.width :, None])[..., 0]

    with rounding._rounding_otherwise(policy, torch.bfloat16):
        right = scored(trial.ids)
    assert (right - scored(trial.ids))[trial.mask[:, -trial.width :].bool()].abs().mean() > 0.25
    assert check.compare(policy, lambda: trial, lambda _: right) is None
    assert "from the model's own" in check.compare(policy, lambda: trial, lambda _: scored(trial.ids.roll(1, 0)))


def test_a_compiled_pass_keeps_no_expanded_experts_and_the_budget_has_room_for_one_stack():
    """In float32 it compiles only with our own grouped product, which Inductor gives the right strides."""

    def note(graph, _):
        saved.extend(one.meta["val"].shape for one in graph.graph.output_node().args[0] if one.op != "placeholder")
        return graph

    saved, model = [], with_lora(family_model("mixtral", num_hidden_layers=1), **ON_EXPERTS)
    quantize_base(Policy(model), DEVICE)
    experts = model.base_model.model.model.layers[0].mlp.experts
    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    inputs = torch.randn(6, 128, requires_grad=True), torch.rand(6, 4).topk(2).indices, torch.ones(6, 2)
    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(*inputs), experts(*inputs))
    assert max(shape.numel() for shape in saved) < experts.get_base_layer().down_proj.numel()
    assert expanded_bytes(model.modules(), 2) == 2 * experts.get_base_layer().gate_up_proj.numel()


def test_lora_trains_on_an_fp8_base_and_resumes(tmp_path, capsys, caplog):
    def start(folder):
        settings = {"quantization": "fp8", "beta": 0.1, "save_strategy": "steps", "save_steps": 1}
        return train_in(tmp_path / folder, source, trainer_options=lora(), **settings)

    source = str(save_tiny_model(tmp_path / "model"))
    (trainer := start("run")).train()
    printed = capsys.readouterr().out
    assert "with its weights in FP8" in printed
    assert trainer.vllm_generation.settings.uses_importance_ratio
    assert trainer.args.model_init_kwargs is None
    assert min(logged(trainer, "grad_norm")) > 0
    assert max(logged(trainer, "rollout/logprob_gap")) < 0.02
    checkpoint = str(tmp_path / "run/checkpoint-1")
    assert recorded_quantization(checkpoint) == "fp8"
    assert all("lora_" in name for name in load_file(f"{checkpoint}/adapter_model.safetensors"))
    (resumed := start("resumed")).train(checkpoint)
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())
    with pytest.raises(ValueError, match='Set `quantization="fp8"` again'):
        train_in(tmp_path, trainer.model)
    warn_of_other_base(Policy(trainer.model), checkpoint)
    assert "to go on as before" not in caplog.text

    trainer.model = trainer.model.merge_and_unload()
    warn_of_other_base(Policy(trainer.model), checkpoint)
    assert 'in FP8. Set `quantization="fp8"` to go on as before' in caplog.text
    trainer.save_model(checkpoint)
    assert not Path(checkpoint, RECORD).exists()


def test_a_base_on_the_host_is_quantised_on_its_way_to_the_device(tmp_path):
    trainer, model = train_in(tmp_path, with_lora(tiny_model()), quantization="fp8"), with_lora(tiny_model())
    moved = []
    model.to = lambda device: moved.append(Policy(model).has_fp8_base)
    trainer._move_model_to_device(model, torch.device("meta"))
    assert moved == [True]


@pytest.mark.parametrize(
    ("adapts", "settings"),
    [(False, {"quantization": "fp8"}), (True, {"quantization": "fp8", "kv_cache_dtype": "fp8", "max_staleness": 1})],
    ids=["all weights", "the cache"],
)
def test_where_only_the_sampler_rounds_the_loss_has_a_ratio_for_each_token(tmp_path, adapts, settings):
    trainer = train_in(tmp_path, trainer_options=lora() if adapts else None, **settings)
    trainer.train()
    assert Policy(trainer.model).has_fp8_base == adapts
    assert trainer.vllm_importance_sampling_correction
    assert trainer.vllm_importance_sampling_mode == "token_truncate"
    assert min(logged(trainer, GAP)) > 0.01
    assert logged(trainer, "sampling/importance_sampling_ratio/mean") == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kv_cache_dtype": "fp8", "vllm_importance_sampling_correction": False}, "correction` on"),
        ({"quantization": "fp8", "vllm_importance_sampling_mode": "sequence_mask"}, "token_truncate"),
        ({"kv_cache_dtype": "fp8", "repetition_penalty": 1.2}, "repetition_penalty"),
        ({"quantization": "fp8", "cache_implementation": "static"}, "TRL's own code would generate"),
        ({"quantization": "fp8", "vllm_mode": "server", "engine_kwargs": None}, "server"),
    ],
)
def test_what_would_bias_training_is_refused(tmp_path, settings, reason):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}.* cannot be honoured.*{reason}"):
        train_in(tmp_path, **settings)


def test_with_lora_the_ratio_is_for_each_token_or_off(tmp_path):
    def has_ratio(model, **settings):
        args = arguments(tmp_path, quantization="fp8", **settings)
        return translate(args, model=ModelSettings(Policy(model), tiny_tokenizer())).uses_importance_ratio

    model = with_lora(tiny_model())
    assert has_ratio(model)
    assert not has_ratio(model, vllm_importance_sampling_correction=False)
    assert not has_ratio(model, repetition_penalty=1.2)
    with pytest.raises(ValueError, match="a long row would get no gradient"):
        has_ratio(model, vllm_importance_sampling_mode="sequence_mask")
    assert not has_ratio(tiny_model().requires_grad_(False), repetition_penalty=1.2), "an evaluation needs none"


def test_rloo_takes_fp8_only_with_lora(tmp_path):
    for settings in ({"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}):
        with pytest.raises(ValueError, match="only GRPO has"):
            rloo.build(tmp_path, **settings)
    trainer = rloo.build(tmp_path, with_lora(tiny_model()), quantization="fp8", **SMALL | {"max_steps": 1})
    trainer.train()
    assert Policy(trainer.model).has_fp8_base
    assert logged(trainer, "grad_norm")[0] > 0


def test_a_published_fp8_checkpoint_trains_on_the_same_path(tmp_path):
    """It has a scale for each block of 128 by 128."""
    folder = Path(save_tiny_model(tmp_path / "model"))
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    exact = weights["model.layers.0.self_attn.q_proj.weight"]
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / fp8.LARGEST
        weights[f"{name}_scale_inv"] = scale.expand([-(-side // 128) for side in weights[name].shape]).clone()
        weights[name] = (weights[name] / scale).to(fp8.FP8)
    save_file(weights, folder / "model.safetensors")
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))

    trainer = train_in(tmp_path, str(folder), trainer_options=lora(), quantization="fp8", max_steps=1)
    trainer.train()
    assert trainer.sampler.stats.decoder == "resident"
    layer = trainer.model.get_base_model().model.layers[0].self_attn.q_proj.base_layer
    assert (fp8.dequantize(layer.weight, layer.weight_scales) - exact).norm() < 0.05 * exact.norm()
    as_exported = create_model_from_path(str(folder), dtype="bfloat16").model.layers[0].self_attn.q_proj
    fp8.quantize_layer(as_exported, DEVICE)
    assert as_exported.weight.equal(layer.weight), "the run has loaded it in float32"
