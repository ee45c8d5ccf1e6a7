"""The launcher's trainer: it saves whole checkpoints or none, and stops cleanly on SIGTERM."""

import io
import logging
import math
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from recipes import checkpoints, runs
from recipes.checkpoints import STAGING
from recipes.problems import printable
from trainers import GRPOTrainer
from trainers.replacing import replaced

logger = logging.getLogger(__name__)

_REFERENCE = "reference.pt"  # not safetensors, which vLLM would load as part of the model


class Trainer(GRPOTrainer):
    resolved: dict[str, Any]
    """The run's settings, of which each checkpoint gets a copy."""
    resumed: dict[str, Any] | None = None
    """The `trainer_state.json` of the checkpoint that the run resumes from."""

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        # Each epoch shuffles once, and TRL would start again from the first order. Carry-over finds its own place.
        for _ in range(int(self.resumed["epoch"]) if self.resumed and not self.args.max_staleness else 0):
            next(iter(sampler))
        return sampler

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Returns the epoch to start in, and how many of its batches to skip."""
        place = super()._init_training_state(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # how often to log and save, which a checkpoint brings back
        if not self.resumed or has_length(self.train_dataset) or self.args.ignore_data_skip:
            return place
        # Transformers would look for the place in a stream's first pass. It counts a pass as `max_steps` long.
        epoch, batches = self.resumed["epoch"], self.resumed["max_steps"] * self.args.gradient_accumulation_steps
        return (passes := math.ceil(epoch) - 1), round((epoch - passes) * batches)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if (reference := self._synced_reference()) and (file := Path(checkpoint, _REFERENCE)).exists():
            reference.load_state_dict(torch.load(file, "cpu", weights_only=True, mmap=True))
        elif self.args.sync_ref_model:
            logger.warning("The reference of `sync_ref_model` is not restored. It is `model_name_or_path` again.")

    def _synced_reference(self) -> Any:
        """TRL moves it towards the policy, and does not save it."""
        is_whole = self.args.sync_ref_model and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        return self.accelerator.unwrap_model(self.ref_model, keep_torch_compile=False) if is_whole else None

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # resumed after its last step, a run would take one more
            super()._run_epoch(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.args.log_completions:
            return super().log(*args, **kwargs)
        with redirect_stdout(io.StringIO()) as printed:  # TRL prints completions as they are, escape codes and all
            super().log(*args, **kwargs)
        print(printable(printed.getvalue()), end="", flush=True)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Transformers writes it under `STAGING`. Uploading it and removing older ones wait until it has its name."""
        args, state, folder = self.args, self.state, Path(self.args.output_dir)
        staged = folder / STAGING / f"checkpoint-{state.global_step}"
        elsewhere = {"_get_output_dir": lambda trial: str(staged.parent), "_push_from_checkpoint": lambda _: None}
        with self._saving(staged.name):
            with replaced(self.__dict__, **elsewhere):
                super()._save_checkpoint(model, trial)
            if state.best_model_checkpoint == str(staged):
                state.best_model_checkpoint = str(folder / staged.name)
            if args.should_save:
                state.save_to_json(str(staged / "trainer_state.json"))
                runs.save_config(staged, self.resolved)
                if reference := self._synced_reference():
                    torch.save(reference.state_dict(), staged / _REFERENCE)
            self.accelerator.wait_for_everyone()  # each rank writes files of its own
            with self.accelerator.main_process_first():  # a node that does not share the folder has its own to move
                if args.local_process_index == 0 and staged.exists():
                    checkpoints.list_contents(staged)
                    checkpoints.publish(staged, folder)
                    checkpoints.remove_old_checkpoints(folder, args.save_total_limit, state.best_model_checkpoint)
            self.accelerator.wait_for_everyone()
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder / staged.name))

    def save_final_model(self) -> None:
        folder = Path(self.args.output_dir)
        with self._saving("The model"):
            self.save_model(str(folder / STAGING), _internal_call=True)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                checkpoints.publish_model(folder)

    @contextmanager
    def _saving(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:  # a full disk is any of these, by who was writing
            shutil.rmtree((folder := Path(self.args.output_dir)) / STAGING, ignore_errors=True)
            kept = "".join(f" {last} is whole." for last in checkpoints.list_checkpoints(folder)[-1:])
            raise OSError(
                f"{name} could not be saved in {folder}. Is the disk full?{kept} The cause: {error}"
            ) from error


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
