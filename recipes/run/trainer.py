"""The launcher's trainer: it keeps its settings in each checkpoint, and stops cleanly on SIGTERM."""

import io
import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from recipes.problems import printable
from recipes.run import folders as runs
from recipes.run.base_model import Record
from recipes.run.checkpoints import publish_model
from recipes.run.scores import estimate_mean
from trainers import GRPOTrainer, RLOOTrainer
from trainers.checkpoints.files import STAGING, saving
from trainers.compat.state import metrics_of
from trainers.trainer import Trainer


class RecipeTrainer(Trainer):
    """It goes before one of our trainers among the bases of a class."""

    resolved: dict[str, Any]
    """The run's settings, of which each checkpoint gets a copy."""
    started_from = Record()

    def check_resume(self, checkpoint: Path) -> None:
        """Raises what `train` would, before anything in the folder is moved."""
        self._find_place(checkpoint)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Its reward is worked out as `volley eval` does it: the mean over prompts, with that mean's interval."""
        self._held_out_rewards: list[torch.Tensor] = []
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self._held_out_rewards:
            rewards, group = torch.cat(self._held_out_rewards), self.num_generations_eval
            totals = (rewards * self.reward_weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)
            means = totals[: len(totals) // group * group].view(-1, group).nanmean(1)
            if hasattr(dataloader.dataset, "__len__"):  # several ranks fill their last batch with repeats
                means = means[: len(dataloader.dataset)]
            for name, value in zip(("", "_low", "_high"), estimate_mean(means.double().numpy()), strict=True):
                if not math.isnan(value):
                    metrics_of(self, "eval")[f"reward{name}"] = [value]
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().prediction_step(*args, **kwargs)
        self._held_out_rewards.append(self._rollouts.current.scores.cpu())
        return output

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.args.log_completions:
            return super().log(*args, **kwargs)
        with redirect_stdout(io.StringIO()) as printed:  # TRL prints completions as they are, escape codes and all
            super().log(*args, **kwargs)
        print(printable(printed.getvalue()), end="", flush=True)

    def _complete_checkpoint(self, checkpoint: Path) -> None:
        super()._complete_checkpoint(checkpoint)
        if self.args.should_save:
            runs.save_config(checkpoint, self.resolved)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        self.started_from.write(Path(output_dir or self.args.output_dir))

    def save_final_model(self) -> None:
        folder = Path(self.args.output_dir)
        with saving("The model", folder):
            self.save_model(str(folder / STAGING), _internal_call=True)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                publish_model(folder)


class _Grpo(RecipeTrainer, GRPOTrainer):
    pass


class _Rloo(RecipeTrainer, RLOOTrainer):
    pass


TRAINERS = {"grpo": _Grpo, "rloo": _Rloo}


class SetFinalModelAside(TrainerCallback):
    """Only once training begins is it known whether a resumed run has steps left."""

    def __init__(self, resumed: Path) -> None:
        self._resumed = resumed

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and state.global_step < state.max_steps:
            runs.set_final_model_aside(Path(args.output_dir), self._resumed)


class StopOnSigterm(TrainerCallback):
    """Saves at the end of the step, and ends training. A signal to any one rank stops them all."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._signalled, self.has_stopped = accelerator, False, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stops(state, control):
            control.should_log, control.should_evaluate, control.should_save = True, False, True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stops(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.has_stopped:
            control.should_evaluate = control.should_save = False

    def _stops(self, state: Any, control: Any) -> bool:
        signalled = torch.tensor([float(self._signalled)], device=self._accelerator.device)
        if self._accelerator.gather(signalled).any() and state.global_step < state.max_steps:
            self.has_stopped = control.should_training_stop = True
        return self.has_stopped
