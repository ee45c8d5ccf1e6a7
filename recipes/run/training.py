"""A checked run -> a trained model."""

import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from trl import get_peft_config, get_quantization_config

from recipes.run import folders as runs
from recipes.run.checks import Run
from recipes.run.diagnosis import Diagnosis
from recipes.run.functions import FunctionError
from recipes.run.report import Report, last_text, series
from recipes.run.trainer import RecipeTrainer, StopOnSigterm
from trainers.checkpoints import files as checkpoints
from trainers.compat.state import latest_samples


def train(run: Run) -> None:
    args, model = run.config.args, run.config.model
    args.model_init_kwargs = model_options(run)
    # Inside `train`, and not before it, a sharded model is wrapped for training before it is evaluated.
    args.eval_on_start |= run.test is not None and not run.checkpoint
    with runs.locked(Path(args.output_dir)) if args.process_index == 0 else nullcontext():
        trainer = build_trainer(
            RecipeTrainer, run, model.model_name_or_path, eval_dataset=run.test,
            quantization_config=get_quantization_config(model), peft_config=get_peft_config(model),
        )  # fmt: skip
        stop = StopOnSigterm(trainer.accelerator)
        for callback in (Report(), Diagnosis(bool(run.config.recipe.reward_model_name_or_path)), stop):
            trainer.add_callback(callback)
        try:
            _train(trainer, run, stop)
        except FunctionError as error:
            step = trainer.state.global_step
            when = f"At step {step + 1}" if trainer.model.training else f"In the evaluation at step {step}"
            raise ValueError(f"{when}, {error}") from error
        finally:
            if trainer.sampler:
                trainer.sampler.close()
    if stop.has_stopped:
        checkpoint = Path(args.output_dir, f"checkpoint-{trainer.state.global_step}")
        trainer.accelerator.print(f"Stopped by SIGTERM, and saved {checkpoint}. `--resume_from_checkpoint` continues.")
    else:
        _summarise(trainer)
        if args.push_to_hub:
            trainer.push_to_hub(dataset_name=run.config.recipe.dataset_name)
    if args.world_size > 1:
        trainer.accelerator.end_training()  # destroys the process group, whose threads could otherwise abort the exit
    if stop.has_stopped:
        sys.exit(128 + signal.SIGTERM)


def _train(trainer: RecipeTrainer, run: Run, stop: StopOnSigterm) -> None:
    args, folder = run.config.args, Path(run.config.args.output_dir)
    trainer.resolved = resolved = run.config.resolved
    if run.checkpoint:
        trainer.check_resume(run.checkpoint)
    if args.should_save:
        model = runs.set_earlier_run_aside(folder, run.checkpoint, resolved["model_name_or_path"])
        resolved["model_name_or_path"] = model
        for adapter in getattr(trainer.model, "peft_config", {}).values():
            adapter.base_model_name_or_path = model
        runs.save_config(folder, resolved)
    if run.checkpoint:
        state = checkpoints.read_state(run.checkpoint)
        done = " No steps are left: raise `max_steps` to train on." * (0 < args.max_steps <= state["global_step"])
        trainer.accelerator.print(f"Resuming from {run.checkpoint}, after step {state['global_step']}.{done}")
    with stop.listening():
        trainer.train(resume_from_checkpoint=run.checkpoint and str(run.checkpoint))
        if stop.has_stopped:
            return
        trainer.save_final_model()
    if run.test is not None and _saved_step(trainer) not in series(trainer.state.log_history, "eval_reward"):
        trainer.evaluate()


def _saved_step(trainer: RecipeTrainer) -> int:
    """The step whose weights the final model has."""
    is_best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    return checkpoints.step_of(Path(trainer.state.best_model_checkpoint)) if is_best else trainer.state.global_step


def model_options(run: Run) -> dict[str, Any]:
    """For `from_pretrained`."""
    model = run.config.model
    options = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    return options | (run.config.args.model_init_kwargs or {})


def build_trainer(kind: type, run: Run, model: Any, **options: Any) -> Any:
    factories = {key: environment.factory for key, environment in run.environments.items()}
    trainer = kind(
        model,
        run.rewards[:],
        run.config.args,
        train_dataset=run.train,
        processing_class=run.processor,
        tools=run.tools or None,
        environment_factory=factories.get(None, factories or None),
        rollout_func=run.rollout_func,
        agent_func=run.agent_func,
        **options,
    )
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    return trainer


def _summarise(trainer: Any) -> None:
    say = trainer.accelerator.print
    if held_out := series(trainer.state.log_history, "eval_reward"):
        before = f"{held_out[0]:.3f} before, " if 0 in held_out else ""
        step = step if (step := _saved_step(trainer)) in held_out else max(held_out)
        best = f" step {step}, the best" * (step < trainer.state.global_step)
        say(f"\nReward on held-out prompts: {before}{held_out[step]:.3f} after{best}")
    samples = {last_text(prompt): completion for prompt, completion in latest_samples(trainer)}
    for prompt, completion in list(samples.items())[:4]:
        say(f"  {prompt[-80:]!r} -> {last_text(completion)[:80]!r}")
    say(f"The model, its metrics and reward.png are saved in {trainer.args.output_dir}")
