"""The private vLLM names that a running engine depends on, and the differences between releases."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import vllm
from packaging.version import Version
from transformers import CONFIG_MAPPING

from rollout.errors import RolloutError

OLDEST, NEWEST = (0, 26), (0, 35)
SLEEP_FREED_NOTHING = "Memory usage increased after sleeping"


def version_error(problem: str) -> RolloutError:
    supported = " to ".join(".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return RolloutError(f"vLLM {vllm.__version__} {problem}. Volley supports vLLM {supported}.")


if not OLDEST <= Version(vllm.__version__).release[:2] <= NEWEST:
    raise version_error("is installed")
try:
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.config import CompilationConfig, get_current_vllm_config, set_current_vllm_config
    from vllm.config.model_arch import ModelArchitectureConfig
    from vllm.model_executor.model_loader import reload
    from vllm.platforms import current_platform
    from vllm.sampling_params import StructuredOutputsParams
except ImportError as error:
    raise version_error(f"lacks something that Volley needs ({error})") from error

__all__ = ["SamplingParams", "StructuredOutputsParams"]


class HotSamplingParams(SamplingParams):
    """Sampling parameters that allow a temperature above 2. vLLM refuses one, though it can sample at any."""

    temperature: float = 1.0

    def _verify_args(self) -> None:
        temperature, self.temperature = self.temperature, 2.0
        super()._verify_args()
        self.temperature = temperature


class _LimitsRows(CompilationConfig):
    """Lowers `max_num_seqs` to the number of recurrent states that the cache holds, or vLLM would refuse to start.

    That number is known only halfway through the start, so the limit is lowered there.
    """

    def resolve_cudagraph_mode_and_sizes(self, *args: Any, **options: Any) -> Any:
        if (cache := options["kv_cache_config"]).has_mamba_layers and not options.get("is_profiling"):
            scheduler = get_current_vllm_config().scheduler_config
            options["max_num_reqs"] = scheduler.max_num_seqs = min(scheduler.max_num_seqs, cache.num_blocks)
        return super().resolve_cudagraph_mode_and_sizes(*args, **options)


def start(folder: str, compilation_config: Any = None, **options: Any) -> Any:
    if not isinstance(given := compilation_config, CompilationConfig):
        given = CompilationConfig(**{"mode": given} if isinstance(given, int) else given or {})
    (own := copy.copy(given)).__class__ = _LimitsRows
    return LLM(folder, compilation_config=own, **options)


def device_type() -> str:
    """Returns the type of device that this build of vLLM runs on."""
    return current_platform.device_type


def has_class(architecture: str) -> bool:
    return architecture in ModelRegistry.models


def can_normalise_images_itself() -> bool:
    return hasattr(vllm.EngineArgs, "mm_device_do_normalize")


def reads_per_layer_configs() -> bool:
    return hasattr(ModelArchitectureConfig, "__getitem__")


def cache_root() -> str:
    return vllm.envs.VLLM_CACHE_ROOT


def import_model_class(architecture: str) -> None:
    """Imports the model's class here.

    Otherwise vLLM inspects it in a subprocess, which takes half a minute the first time.
    """
    if registered := ModelRegistry.models.get(architecture):
        ModelRegistry.register_model(architecture, registered.load_model_cls())


def model_of(llm: Any) -> Any:
    return llm.apply_model(lambda model: model)[0]  # in one process, this returns the object itself


def config_of(llm: Any) -> Any:
    return llm.llm_engine.vllm_config


def misreads_images(llm: Any) -> bool:
    """Returns True on a CPU if an image's tokens must see later ones too, since vLLM's attention there is causal."""
    return device_type() == "cpu" and getattr(config_of(llm).model_config, "is_mm_prefix_lm", False)


@contextmanager
def reloading(llm: Any) -> Iterator[None]:
    """Inside, `load_weights` takes the checkpoint layout, and each layer is repacked for its kernel when complete.

    This is what vLLM's `reload_weights` call does, but that only logs which weights were loaded.
    """
    model, config = model_of(llm), config_of(llm)
    if device_type() == "cpu":  # newer releases pack a CPU's expert weights only when they build the kernel
        for module in model.modules():
            if getattr(getattr(module, "quant_method", None), "moe_kernel", None):
                module.quant_method.moe_kernel = None
    with set_current_vllm_config(config):
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)
        try:
            yield
        finally:
            if hasattr(reload, "finish_reload"):
                reload.finish_reload(model, config.model_config, torch.device(config.device_config.device))
            else:
                reload.finalize_layerwise_reload(model, config.model_config)
        # On a CPU a tied head keeps a packed copy of the embeddings, which a reload leaves stale.
        if device_type() == "cpu" and config.model_config.hf_text_config.tie_word_embeddings:
            for module in model.modules():
                if type(module).__name__ == "ParallelLMHead":
                    module.quant_method.process_weights_after_loading(module)


@contextmanager
def own_classes_for_engine(classes: Iterable[type]) -> Iterator[dict[type, type]]:
    """Undoes vLLM's changes to the Transformers classes that it builds a model from, and its registered config classes.

    On exit, the yielded dict maps each class that vLLM rewrote to a subclass that keeps vLLM's changes.
    """
    before = {kind: (kind.__bases__, dict(vars(kind))) for kind in classes}
    rewritten: dict[type, type] = {}
    configs = dict(CONFIG_MAPPING._extra_content)
    try:
        yield rewritten
    finally:
        CONFIG_MAPPING._extra_content = configs
        for kind, (bases, attributes) in before.items():
            if kind.__bases__ == bases:
                continue
            added, changed = kind.__bases__[len(bases) :], vars(kind).items()
            own = {name: value for name, value in changed if name not in attributes or attributes[name] is not value}
            kind.__bases__ = bases
            for name in own:
                if name in attributes:
                    setattr(kind, name, attributes[name])
                else:
                    delattr(kind, name)
            rewritten[kind] = type(kind.__name__, (kind, *added), own | {"__module__": kind.__module__})


def enqueue(llm: Any, prompts: Any, params: Any) -> list[str]:
    """Adds requests, and returns the ids that their outputs will have. vLLM's own ids carry an extra suffix."""
    return [name.partition("-")[0] for name in llm.enqueue(prompts, params, use_tqdm=False)]


def abort_requests(llm: Any) -> None:
    engine = llm.llm_engine
    engine.abort_request(list(engine.output_processor.request_states), internal=True)


def abort_with_outputs(llm: Any, names: list[str]) -> dict[str, Any]:
    """Aborts requests, and returns what each has drawn. vLLM makes that output only for a request that has a queue."""
    engine = llm.llm_engine
    outputs: list[Any] = []
    for state in engine.output_processor.request_states.values():
        if state.external_req_id in names:
            state.queue = SimpleNamespace(put=outputs.append)
    engine.abort_request(names)
    return {output.request_id: output for output in outputs}


def keep_process_group(llm: Any) -> None:
    """Stops newer releases from destroying the trainer's default process group when an `LLM` is collected."""
    if finalizer := getattr(llm.llm_engine.engine_core, "_finalizer", None):
        finalizer.detach()


class _NeverRewound(dict[int, torch.Generator]):
    """Hides the generators from `get`, which vLLM calls only to rewind one after a partial prefill's draw."""

    def get(self, *_: Any) -> None:  # type: ignore[override]
        return None


def stop_rewinding_generators(llm: Any) -> None:
    """Stops vLLM from rewinding a CPU generator, which would raise. The draws are just as random without it."""

    def replace(worker: Any) -> None:
        if batch := getattr(worker.model_runner, "input_batch", None):
            batch.generators = _NeverRewound()

    llm.collective_rpc(replace)


def start_states_from_zero(llm: Any) -> None:
    """Zeroes a new row's recurrent state.

    Older releases take a first chunk of one token for a decode step, which reads a leftover state.
    """
    layers = config_of(llm).compilation_config.static_forward_context

    def build(builder: Any, names: list[str], common_prefix_len: int, common_attn_metadata: Any, **others: Any) -> Any:
        metadata = type(builder).build(builder, common_prefix_len, common_attn_metadata, **others)
        for row in (common_attn_metadata.seq_lens_cpu_upper_bound == 1).nonzero()[:, 0].tolist():
            for state in (state for name in names for state in layers[name].kv_cache):
                state[metadata.non_spec_state_indices_tensor[row]] = 0
        return metadata

    def mend(worker: Any) -> None:
        for group in chain.from_iterable(worker.model_runner.attn_groups):
            for builder in group.metadata_builders:
                if type(builder).__name__ == "GDNAttentionMetadataBuilder":
                    builder.build = partial(build, builder, group.layer_names)

    if Version(vllm.__version__).release < (0, 32):
        llm.collective_rpc(mend)


def sleep(llm: Any) -> None:
    """Puts the worker to sleep directly.

    Its last act is to assert that the GPU's memory use has not grown, which another process can trip, so that error is
    ignored.
    """
    try:
        llm.collective_rpc("sleep", kwargs={"level": 2})
    except AssertionError as error:
        if SLEEP_FREED_NOTHING not in str(error):
            raise RolloutError(f"vLLM could not put its engine to sleep: {error!r}") from error


def wake(llm: Any, tags: list[str]) -> None:
    llm.collective_rpc("wake_up", kwargs={"tags": tags})
