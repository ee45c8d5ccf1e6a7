"""A checked run -> a trained model."""

import sys
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.utils.logging import disable_progress_bar
from trl import get_peft_config, get_quantization_config

from recipes.checks import Run
from recipes.functions import FunctionError
from recipes.report import Report, last_text, save_config, save_history, series
from trainers import GRPOTrainer


def train(run: Run) -> None:
    args, folder = run.config.args, Path(run.config.args.output_dir)
    if not sys.stderr.isatty():
        disable_progress_bar()  # in a log file, loading the weights alone would fill a screen
    trainer = _build_trainer(run)
    try:
        if args.should_save:
            save_config(folder, run.config.resolved)
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or None)
        trainer.save_model()
        if run.test is not None and trainer.state.global_step not in series(trainer.state.log_history, "eval_reward"):
            trainer.evaluate()
    except FunctionError as error:
        step = trainer.state.global_step
        when = f"At step {step + 1}" if trainer.model.training else f"In the evaluation at step {step}"
        raise ValueError(f"{when}, {error}") from error
    finally:
        if args.should_save and trainer.state.log_history:
            save_history(folder, trainer.state.log_history)
        if trainer.sampler:
            trainer.sampler.close()
    _summarise(trainer)
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=run.config.recipe.dataset_name)
    if args.world_size > 1:
        trainer.accelerator.end_training()  # destroys the process group, whose threads could otherwise abort the exit


def _build_trainer(run: Run) -> Any:
    args, model = run.config.args, run.config.model
    args.model_init_kwargs = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        **(args.model_init_kwargs or {}),
    }
    # Inside `train`, and not before it, a sharded model is wrapped for training before it is evaluated.
    args.eval_on_start |= run.test is not None and not args.resume_from_checkpoint
    factories = {key: environment.factory for key, environment in run.environments.items()}
    trainer = GRPOTrainer(
        model.model_name_or_path,
        run.rewards,
        args,
        train_dataset=run.train,
        eval_dataset=run.test,
        processing_class=run.processor,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
        tools=run.tools or None,
        environment_factory=factories.get(None, factories or None),
        rollout_func=run.rollout_func,
        callbacks=[Report()],
    )
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    return trainer


def _summarise(trainer: Any) -> None:
    say = trainer.accelerator.print
    if held_out := series(trainer.state.log_history, "eval_reward"):
        before = f"{held_out[0]:.3f} before, " if 0 in held_out else ""
        say(f"\nReward on held-out prompts: {before}{held_out[max(held_out)]:.3f} after")
    samples = dict(zip(map(last_text, trainer._logs["prompt"]), trainer._logs["completion"], strict=True))
    for prompt, completion in list(samples.items())[:4]:
        say(f"  {prompt[-80:]!r} -> {last_text(completion)[:80]!r}")
    say(f"The model, its metrics and reward.png are saved in {trainer.args.output_dir}")
