"""Who generates for a trainer: the sampler, with one of its decoders, or else TRL's own code."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from transformers import ProcessorMixin

from rollout.config import needs_resident
from rollout.errors import ModelNotServed, ResidentFails
from rollout.model.policy import Policy
from rollout.model.weights import why_not_streamed
from trainers.setup.model_settings import ModelSettings
from trainers.setup.sampling import SettingNotServed, check_trl_can_generate
from trainers.setup.settings import Settings, added, requires_vllm, translate


class Choice(NamedTuple):
    settings: Settings
    why_trl_generates: str | None


def choose(
    args: Any, policy: Policy, processing_class: Any, state: Any, failure: ModelNotServed | None = None
) -> Choice:
    """`state` is the accelerator's, and `failure` is what ended the last choice."""
    has_resident_failed = isinstance(failure, ResidentFails)
    problem = str(failure) if failure and not has_resident_failed else why_not_streamed(policy)
    settings = translate(args, problem, ModelSettings(policy, processing_class), has_resident_failed)
    return _checked(args, settings, settings.needs_trl or _why_not_sampler(settings, policy, processing_class, state))


def choose_again(
    failed: Settings, error: ModelNotServed, args: Any, policy: Policy, processing_class: Any, state: Any
) -> tuple[Choice, str]:
    """The next choice, and the warning to give. Raises `error` if the user has asked for vLLM."""
    if isinstance(error, SettingNotServed):
        if requires_vllm(args):
            raise ValueError(f"This job asks for vLLM, which cannot serve it, because {error}.")
        return _checked(args, failed, str(error)), f"Going on with TRL's own generation, which is slower, as {error}."
    if failed.config.decoder == "transformers":
        choice = _checked(args, failed, "the sampler cannot run this model")
        return choice, f"Going on with TRL's own generation, which is slower. {error}"
    needs_either = requires_vllm(args) or added(args, "engine_kwargs")
    if needs_resident(failed.config) or (needs_either and not find_spec("vllm")):
        raise error
    settings, reason = choose(args, policy, processing_class, state, error)
    if isinstance(error, ResidentFails):
        return Choice(settings, reason), f"{error} Going on with another, which is slower."
    if settings.config.decoder != "transformers":
        raise error
    return Choice(replace(settings, notes=settings.notes[1:]), reason), settings.notes[0]


def _checked(args: Any, settings: Settings, why_trl_generates: str | None) -> Choice:
    if why_trl_generates:
        check_trl_can_generate(settings.constrained, args.generation_kwargs or {}, why_trl_generates)
    return Choice(settings, why_trl_generates)


def _why_not_sampler(settings: Settings, policy: Policy, processing_class: Any, state: Any) -> str | None:
    fsdp, deepspeed = getattr(state, "fsdp_plugin", None), getattr(state, "deepspeed_plugin", None)
    if settings.config.decoder != "transformers":
        if fsdp and fsdp.fsdp_version != 2:
            raise ValueError("FSDP1 is not supported. Set `fsdp_version: 2`.")
        return None
    if policy.has_virtual_tokens:
        return "the adapter adds virtual tokens. LoRA does not"
    if isinstance(processing_class, ProcessorMixin):
        return "the model takes images and neither the resident decoder nor vLLM is in use"
    return (
        "the model is sharded and neither the resident decoder nor vLLM is in use"
        if fsdp or (deepspeed and deepspeed.zero_stage == 3)
        else None
    )
