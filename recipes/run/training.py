"""A checked run -> a trained model."""

import signal
import sys
import weakref
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from trl import get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from recipes.run import folders as runs
from recipes.run.adapters import explaining_dropout, warn_of_idle_targets
from recipes.run.base_model import checksum, record_base, with_adapter
from recipes.run.chart import series
from recipes.run.checks import Run
from recipes.run.diagnosis import Diagnosis
from recipes.run.functions import FunctionError
from recipes.run.report import Report, held_out_reward, last_text
from recipes.run.trainer import TRAINERS, SetFinalModelAside, StopOnSigterm
from trainers.checkpoints import files as checkpoints
from trainers.compat.state import latest_samples
from trainers.setup.fp8 import loads_on_host


def train(run: Run) -> None:
    args = run.config.args
    # Inside `train`, and not before it, a sharded model is wrapped for training before it is evaluated.
    args.eval_on_start |= run.test is not None and not run.checkpoint
    with runs.locked(Path(args.output_dir)) if args.process_index == 0 else nullcontext():
        trainer = _recipe_trainer(run)
        stop, report = StopOnSigterm(trainer.accelerator), Report(partial(latest_samples, weakref.proxy(trainer)))
        for callback in (report, Diagnosis(bool(run.config.recipe.reward_model_name_or_path)), stop):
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
            if args.should_save and trainer.state.log_history:
                with suppress(OSError):  # a full disk has been reported, or will be
                    report.draw(Path(args.output_dir), trainer.state.log_history)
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


def _recipe_trainer(run: Run) -> Any:
    recipe, args, model = run.config.recipe, run.config.args, run.config.model
    options: dict[str, Any] = {"eval_dataset": run.test, "callbacks": run.callbacks}
    if run.token_loss_func:
        options["token_loss_func"] = run.token_loss_func
    policy = load_model(run) if run.adapter else model.model_name_or_path
    if not run.adapter:
        options |= {"quantization_config": get_quantization_config(model), "peft_config": get_peft_config(model)}
    if not run.adapter or recipe.reward_model_name_or_path:  # TRL loads one of them
        args.model_init_kwargs = model_options(run)
    with explaining_dropout():
        trainer = build_trainer(TRAINERS[recipe.trainer], run, policy, **options)
    if not run.adapter and args.should_save:
        warn_of_idle_targets(trainer.model)
    return trainer


def _train(trainer: Any, run: Run, stop: StopOnSigterm) -> None:
    args, folder = run.config.args, Path(run.config.args.output_dir)
    trainer.resolved = resolved = run.config.resolved
    if run.checkpoint:
        trainer.check_resume(run.checkpoint)
    if args.should_save:
        adapter_checksum = run.adapter and checksum(run.adapter)  # before it may be set aside
        models = [resolved["model_name_or_path"], run.config.model.model_name_or_path]
        resolved["model_name_or_path"], base = runs.set_earlier_run_aside(folder, run.checkpoint, models)
        record_base(trainer, base, model_options(run), adapter_checksum)
        runs.save_config(folder, resolved)
    if run.checkpoint:
        trainer.add_callback(SetFinalModelAside(run.checkpoint))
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


def _saved_step(trainer: Any) -> int:
    """The step whose weights the final model has."""
    is_best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    return checkpoints.step_of(Path(trainer.state.best_model_checkpoint)) if is_best else trainer.state.global_step


def model_options(run: Run) -> dict[str, Any]:
    """For `from_pretrained`."""
    model = run.config.model
    options = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    return options | (run.config.args.model_init_kwargs or {})


def load_model(run: Run) -> Any:
    """Returns the config's model, with the run's adapter on it."""
    args = run.config.args
    options = model_options(run) | {"trust_remote_code": args.trust_remote_code}
    if quantization := get_quantization_config(run.config.model):
        options["quantization_config"] = quantization
    if args.world_size > 1 or loads_on_host(args):  # the trainer places it
        options["device_map"] = None
    model = create_model_from_path(run.config.model.model_name_or_path, **options)
    return with_adapter(model, run.adapter, run.trains) if run.adapter else model


def build_trainer(kind: type, run: Run, model: Any, **options: Any) -> Any:
    factories = {key: environment.factory for key, environment in run.environments.items()}
    playing = {
        "tools": run.tools,
        "environment_factory": factories.get(None, factories),
        "rollout_func": run.rollout_func,
        "agent_func": run.agent_func,
    }
    options |= {name: given for name, given in playing.items() if given}
    trainer = kind(
        model, run.rewards[:], run.config.args, train_dataset=run.train, processing_class=run.processor, **options
    )
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    return trainer


def _summarise(trainer: Any) -> None:
    say = trainer.accelerator.print
    if held_out := {one["step"]: held_out_reward(one) for one in trainer.state.log_history if "eval_reward" in one}:
        before = f"{held_out[0]} before, " if 0 in held_out else ""
        step = step if (step := _saved_step(trainer)) in held_out else max(held_out)
        best = f" step {step}, the best" * (step < trainer.state.global_step)
        say(f"\nReward on held-out prompts: {before}{held_out[step]} after{best}")
    samples = {last_text(prompt): completion for prompt, completion, _ in latest_samples(trainer)}
    for prompt, completion in list(samples.items())[:4]:
        say(f"  {prompt[-80:]!r} -> {last_text(completion)[:80]!r}")
    say(f"The model, its metrics, samples and reward.png are saved in {trainer.args.output_dir}")
