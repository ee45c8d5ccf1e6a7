"""The keys of older versions of TRL and Transformers, and of open-r1, and what becomes of each."""

import logging
import os
from typing import NamedTuple

from recipes.config.settings import Setting

logger = logging.getLogger(__name__)


class Renamed(NamedTuple):
    key: str


class Ignored(NamedTuple):
    reason: str


class Variable(NamedTuple):
    """Its value goes into the environment."""

    name: str


OLDER_KEYS: dict[str, Renamed | Ignored | Variable] = {
    "torch_dtype": Renamed("dtype"),
    "evaluation_strategy": Renamed("eval_strategy"),
    "no_cuda": Renamed("use_cpu"),
    "vllm_max_model_len": Renamed("vllm_max_model_length"),
    "vllm_guided_decoding_regex": Renamed("vllm_structured_outputs_regex"),
    "wandb_log_unique_prompts": Renamed("log_unique_prompts"),
    "hub_model_revision": Renamed("hub_revision"),
    "logging_dir": Variable("TENSORBOARD_LOGGING_DIR"),
    "wandb_entity": Variable("WANDB_ENTITY"),
    "wandb_project": Variable("WANDB_PROJECT"),
    "wandb_run_group": Variable("WANDB_RUN_GROUP"),
    "overwrite_output_dir": Ignored("an earlier run's files are always moved to `previous-N`"),
    "vllm_device": Ignored("the sampler shares the trainer's GPU"),
    "vllm_dtype": Ignored("the sampler takes the model's type. `engine_kwargs` can give it another `dtype`"),
    "vllm_enable_prefix_caching": Ignored("prefixes are always cached, and cleared with each sync"),
    "use_liger_loss": Ignored("the packed update has a fused output layer of its own"),
    "save_safetensors": Ignored("weights are always saved as safetensors"),
    "benchmarks": Ignored("`volley eval` scores a model"),
    **dict.fromkeys(("push_to_hub_revision", "overwrite_hub_revision"), Ignored("`push_to_hub` uploads the model")),
    **dict.fromkeys(
        ("accelerate_config", "num_processes", "num_machines", "mixed_precision"),
        Ignored("give it to `accelerate launch`"),
    ),
}


def with_current_keys(settings: dict[str, Setting]) -> dict[str, Setting]:
    """Returns the settings under today's keys, with a notice for each that was another."""
    fates, current = dict(OLDER_KEYS), {}
    if "vllm_device" in settings:
        fates["vllm_gpu_memory_utilization"] = Ignored("beside `vllm_device`, it is meant for a GPU of vLLM's own")
    for key, setting in settings.items():
        match fates.get(key):
            case Renamed(new):
                logger.warning("`%s` is read as `%s`.", key, new)
                current[new] = setting
            case Ignored(reason):
                logger.warning("`%s` is ignored: %s.", key, reason)
            case Variable(name) if setting.value is not None:
                logger.warning("`%s` sets the environment variable %s.", key, name)
                os.environ[name] = str(setting.value)
            case None:
                current[key] = setting
    return current
