"""Training a recipe with Volley or with stock TRL, and noting the reward and the time after each step."""

import tempfile
import time
from copy import deepcopy
from dataclasses import fields, replace
from typing import Any

import torch
import trl
from transformers import TrainerCallback

import trainers
from recipes.config.build import Config
from recipes.config.settings import find_recipe, read_flags, read_yaml
from recipes.run.checks import prepare
from recipes.run.training import build_trainer, model_options

_ONLY_TRAINING = ["--do_eval=false", "--eval_strategy=no", "--save_strategy=no", "--report_to=none"]
_ONLY_TRAINING += ["--logging_steps=1", "--disable_tqdm=true"]
_ONLY_FOR_SPEED = {"decoder", "engine_kwargs", "memory_budget", "share_prompts", "speculation"}  # of Volley's arms


def train(arm: str, recipe: str, flags: list[str]) -> dict[str, Any]:
    """Returns the reward of each step, and the seconds from before the model loads to the end of that step.

    The launcher reads the recipe, the `flags`, the data and the rewards for both arms.
    """
    if torch.cuda.is_available():
        flags = ["--use_vllm=true", *flags]
    else:  # TRL cannot sync vLLM's CPU build, and without vLLM its loss has no importance ratio
        flags = [*flags, "--vllm_importance_sampling_correction=false"]
    path = find_recipe(recipe)
    with tempfile.TemporaryDirectory() as folder:
        settings = read_yaml(path) | read_flags([*flags, *_ONLY_TRAINING, f"--output_dir={folder}"])
        run = prepare(settings, path.parent)
        if run.adapter or run.agent_func or run.token_loss_func or run.config.recipe.trainer != "grpo":
            raise ValueError("Only GRPO from a plain model, without `agent_func` or `token_loss_func`, is compared.")
        if arm == "trl":
            run.config = replace(run.config, args=_trls_arguments(run.config))
        model = run.config.model
        run.config.args.model_init_kwargs = model_options(run)
        clock = _Clock(arm)
        trainer = build_trainer(
            (trl if arm == "trl" else trainers).GRPOTrainer,
            run,
            model.model_name_or_path,
            callbacks=[*run.callbacks, clock],
            peft_config=trl.get_peft_config(model),
            quantization_config=trl.get_quantization_config(model),
        )
        trainer.train()
    decoder = "vllm" if trainer.use_vllm else "transformers"
    if sampler := getattr(trainer, "sampler", None):
        decoder = sampler.stats.decoder
        sampler.close()
    return {"seed": run.config.args.seed, "decoder": decoder, **clock.columns}


def _trls_arguments(config: Config) -> Any:
    known, ours = ({own.name for own in fields(kind.GRPOConfig) if own.init} for kind in (trl, trainers))
    if lacking := sorted(config.given & ours - known - _ONLY_FOR_SPEED):
        raise ValueError(f"TRL has no `{lacking[0]}`, so its arm would not run the same recipe.")
    return trl.GRPOConfig(**{name: deepcopy(config.resolved[name]) for name in config.given & known})


class _Clock(TrainerCallback):
    """Starts when it is made. CPU seconds are those of this process, which holds the engine too."""

    def __init__(self, arm: str) -> None:
        self.columns: dict[str, list[float]] = {}
        self._arm, self._began, self._cpu_began = arm, time.perf_counter(), time.process_time()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" not in logs:
            return
        step = {
            # Under dynamic sampling `reward` is that of the chosen groups, which says little about the policy.
            "reward": round(logs.get("dynamic_sampling/sampled_reward", logs["reward"]), 4),
            "flat": round(logs["frac_reward_zero_std"], 3),
            "length": round(logs["completions/mean_length"], 1),
            "seconds": round(time.perf_counter() - self._began, 2),
            "cpu_seconds": round(time.process_time() - self._cpu_began, 2),
        }
        print(self._arm, f"step {state.global_step}", *(f"{name} {value}" for name, value in step.items()), flush=True)
        for name, value in step.items():
            self.columns.setdefault(name, []).append(value)
