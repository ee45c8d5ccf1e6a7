"""Whether a model can be run in packed passes."""

from typing import Any

import torch

from rollout.model.families import PACKED, family_of
from rollout.model.modules import modules_of
from rollout.model.policy import Policy, is_a
from rollout.model.structure import BACKWARD_HOOKS, FORWARD_HOOKS, find_hook, find_own_code

_MUST_BE_OFF = ("attn_logit_softcapping", "use_bidirectional_attention", "router_jitter_noise", "attention_dropout")


def why_not_packed(policy: Policy) -> str | None:
    """Returns the reason, and the cure where there is one."""
    if not family_of(policy.config).packed_as or not policy.architecture.__module__.startswith("transformers."):
        return f"it runs {', '.join(PACKED)} models, not {policy.architecture.__name__}"
    text = policy.config.get_text_config()
    if name := next((name for name in _MUST_BE_OFF if getattr(text, name, None) not in (None, 0, "vision")), None):
        return f"the model sets `{name}`" + ". Set it to 0 in the model's config" * name.endswith(("dropout", "noise"))
    if policy.rotary_depends_on_length:
        return "the model's rotary frequencies depend on the batch's length"
    for adapter in getattr(policy.module, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a plain LoRA. Use `LoraConfig`"
    if policy.spec.state_bytes and not all(map(_is_plain_delta_net, modules_of(policy.module))):
        return "a Gated DeltaNet is adapted as a whole, in its convolution, or sharded by ZeRO-3. Use FSDP2 and LoRA"
    if is_a(policy.base.get_output_embeddings(), "BaseTunerLayer"):
        return "the output layer has an adapter. Train it with `modules_to_save` instead"
    return why_bypassed(policy)


def why_bypassed(policy: Policy) -> str | None:
    """Returns a user's change to the model that a packed pass might not honour.

    No comparison could clear a hook, which may act only in training, on the gradient, or from a later step on.
    """
    head = policy.base.get_output_embeddings()  # TRL's loss does not call it either
    return find_own_code(policy) or find_hook(policy, BACKWARD_HOOKS) or find_hook(policy, FORWARD_HOOKS, but_on=head)


def why_experts_are_slow(policy: Policy) -> str | None:
    """Returns why an unsharded mixture's experts run one at a time, in code that cannot be compiled."""
    for module in modules_of(policy.module):
        stack = module._parameters.get("down_proj")
        if stack is None or not stack.is_floating_point():
            continue
        if (kind := module.config._experts_implementation) == "eager":
            return 'the model has `experts_implementation="eager"`. Unset that'
        if kind == "grouped_mm" and stack.dtype != torch.bfloat16:
            return 'its experts have a fast product only in bfloat16. Load the model with `dtype="bfloat16"`'
    return None


def _is_plain_delta_net(module: Any) -> bool:
    """False if the module holds a Gated DeltaNet with an adapted or sharded convolution, whose weight is read as is."""
    if not (mixer := module._modules.get("linear_attn")):
        return True
    convolution = mixer._modules.get("conv1d")
    is_whole = type(convolution) is torch.nn.Conv1d and not hasattr(convolution.weight, "ds_id")
    return is_whole and not hasattr(convolution, "_hf_hook") and mixer.activation == "silu"
