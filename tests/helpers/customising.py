"""Ways in which users change a model's code. Each takes a tiny Llama and pytest's `monkeypatch`."""

import sys
import types

import torch
from transformers import AttentionInterface, LlamaModel
from transformers.integrations import sdpa_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama
from trl.trainer.utils import add_fused_lm_head


class ScaledBackbone(LlamaModel):
    def forward(self, input_ids=None, inputs_embeds=None, **kwargs):
        return super().forward(inputs_embeds=1.01 * self.embed_tokens(input_ids), **kwargs)


def subclassed_backbone(model, _):
    model.model.__class__ = ScaledBackbone


def softer_attention(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, 0.99 * query, *args, **kwargs)


def registered_attention(model, monkeypatch):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

    monkeypatch.setitem(AttentionInterface._global_mapping, "softer", softer_attention)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "softer", sdpa_mask)
    model.set_attn_implementation("softer")


def replaced_sdpa(_, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", softer_attention)


def replaced_method(model, _):
    forward = model.model.forward
    model.model.forward = lambda input_ids, **kwargs: forward(input_ids=input_ids.flip(0).flip(0), **kwargs)


def method_under_trls(model, _):
    forward = model.forward
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    add_fused_lm_head(model)


def patched_class(_, monkeypatch):
    forward = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, states: 1.01 * forward(self, states))


def patched_function(_, monkeypatch):
    rotate = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: 0.99 * rotate(states))


def steering_hook(model, _):
    model.model.layers[0].register_forward_hook(lambda _, __, output: output + 0.01)


def global_hook(_, monkeypatch):
    monkeypatch.setitem(torch.nn.modules.module._global_forward_hooks, -1, lambda *_: None)


def other_activation(model, _):
    model.model.layers[1].mlp.act_fn = torch.nn.Mish()


def other_constant(model, _):
    model.model.layers[1].self_attn.scaling *= 1.01


def other_frequencies(model, _):
    model.model.rotary_emb.inv_freq[8:] /= 1.05


def library_function_as_method(model, _):
    model.model.layers[1].mlp.act_fn.forward = torch.nn.functional.gelu


def patched_in_torch(_, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, attend.__name__, lambda *args, **kwargs: 0.99 * attend(*args, **kwargs))


def patched_under_attention(_, monkeypatch):
    repeat = sdpa_attention.repeat_kv
    monkeypatch.setattr(sdpa_attention, "repeat_kv", lambda *args: 0.99 * repeat(*args))


def in_module_named_like_a_library(model, monkeypatch):
    module = types.ModuleType("profile")
    module.__file__ = "profile.py"
    monkeypatch.setitem(sys.modules, "profile", module)
    forward = types.FunctionType((lambda self, states: 1.01 * self.silu(states)).__code__, vars(module))
    members = {"forward": forward, "silu": staticmethod(torch.nn.functional.silu)}
    model.model.layers[1].mlp.act_fn = type("Mine", (torch.nn.Module,), members)()


def hook_that_acts_only_in_training(model, _):
    model.model.layers[0].register_forward_hook(lambda layer, _, out: out - out.mean(1, True) / 2 * layer.training)


def hook_that_also_asks_for_gradients(model, _):
    model.model.layers[0].register_forward_hook(lambda _, __, output: (output + 0.01).requires_grad_(True))


# Each with a part of the line that tells the user.
OWN_CODE = {
    subclassed_backbone: "module `model` (ScaledBackbone) runs a `forward` that is not the library's",
    registered_attention: "the attention function `softer` is not Transformers' own",
    replaced_sdpa: "the attention function `sdpa` is not Transformers' own",
    replaced_method: "module `model` has its `forward` replaced",
    method_under_trls: "the model has its `forward` replaced",
    patched_class: "(LlamaRMSNorm) runs a `forward` that is not the library's",
    patched_function: "(LlamaAttention) runs a `rotate_half` that is not the library's",
    library_function_as_method: "module `model.layers.1.mlp.act_fn` has its `forward` replaced",
    patched_in_torch: "`torch.nn.functional.scaled_dot_product_attention` is replaced",
    patched_under_attention: "the attention function `sdpa` is not Transformers' own",
    in_module_named_like_a_library: "(Mine) runs a `forward` that is not the library's",
    steering_hook: "module `model.layers.0` has a forward hook",
    hook_that_acts_only_in_training: "module `model.layers.0` has a forward hook",
    hook_that_also_asks_for_gradients: "module `model.layers.0` has a forward hook",
    global_hook: "a hook is registered for all modules",
}
# A packed pass runs these as they are.
ONLY_DECODERS_BYPASS = {
    other_frequencies: "module `model.rotary_emb` has another `inv_freq` than the config gives",
    other_activation: "module `model.layers.1.mlp.act_fn` is a Mish, where the config builds a",
    other_constant: "module `model.layers.1.self_attn` has `scaling=",
}
