"""The hooks that make a resumed run the unbroken run and keep every finished step, in the order of their calls."""

import copy
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from transformers import DefaultFlowCallback, TrainerControl

from rollout.model.policy import Policy
from trainers.checkpoints import files as checkpoints
from trainers.checkpoints import weights
from trainers.checkpoints.batch import batch_writer, can_save_batch, check_batch, load_batch
from trainers.checkpoints.files import STAGING, Writer
from trainers.checkpoints.reference import load_reference, reshard_reference, save_reference
from trainers.checkpoints.rescue import FinishedSteps, RandomState, Ranks, Snapshot, is_finite
from trainers.compat.configs import micro_steps_per_batch, with_groups
from trainers.compat.overrides import is_overridden
from trainers.compat.state import changing_attributes, is_inside_batch, renew_batch, start_at, sync_reference_first
from trainers.data import order as data_order
from trainers.data.order import Place
from trainers.data.streams import Feed, Stream
from trainers.packed.hooks import acts_in_backward
from trainers.replacing import replaced
from trainers.setup import fp8

logger = logging.getLogger(__name__)

_FILES_OF_THE_PLACE = ("data_order", "batch_", "open_groups_", "dynamic_sampling")
_SAMPLER_STATE = "sampler_state_{}.json"

# TRL's trainer to a type checker, and nothing at run time, so that this class suits each of them.
if TYPE_CHECKING:
    from trl import GRPOTrainer as Base
else:
    Base = object


class Resuming(Base):
    _stream: Stream | None = None
    """The stream that the constructor was given, if any."""
    _feed: Feed | None = None
    """During `train` on a stream."""
    _steps: FinishedSteps | None = None
    """During `train`, if the job saves at all."""
    _first_batch = 0
    """The number of the first batch that this call of `train` samples, counted from the start of the data."""
    _saved_step = 0
    sampler: Any
    _rollouts: Any
    _dynamic_sampling: Any
    _has_restored_batch = _survives_failed_pass = False

    # The step's hooks call these three.

    @contextmanager
    def _resuming(self, resume_from_checkpoint: Any, trial: Any) -> Iterator[str | None]:
        """Around `train`. It gives the checkpoint to resume from."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_whole(Path(self.args.output_dir), not self.args.save_only_model)
        checkpoint = str(resume_from_checkpoint) if resume_from_checkpoint else None
        self._place = self._find_place(Path(checkpoint)) if checkpoint else None
        self._table_keys = cache(partial(data_order.table_keys, self.train_dataset))
        self._first_batch, self._has_restored_batch = 0, False
        self._load_own_state(None)
        start_at(self, 0, None)
        try:
            with self._keeping_finished_steps(trial) if self.args.save_strategy != "no" else nullcontext():
                yield checkpoint
        finally:
            self._close_feed()

    def _use_restored_batch(self) -> None:
        if self._has_restored_batch and self.model.training:
            self._has_restored_batch = False
            renew_batch(self)

    def _after_training_step(self) -> None:
        if self.is_fsdp_enabled and getattr(self.args, "sync_ref_model", False):
            reshard_reference(self)

    # Transformers' hooks.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._load_published_form(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        fp8.warn_of_other_base(Policy(self.model), resume_from_checkpoint)
        # Beside other adapters, such as the reference that TRL adds, Transformers leaves out the default one.
        adapters = getattr(self.model, "peft_config", {})
        is_saved = Path(resume_from_checkpoint, "adapter_config.json").exists() and not self.is_fsdp_enabled
        if is_saved and "default" in adapters and len(adapters) > 1:
            self.model.load_adapter(resume_from_checkpoint, "default", is_trainable=True)

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        """Returns the epoch to start in, and how many of its micro-batches to skip."""
        place = super()._init_training_state(max_steps, steps_per_epoch, epochs, *args)
        self.state.compute_steps(self.args, max_steps)  # how often to log and save, which a checkpoint brings back
        self._saved_step = self.state.global_step
        self._close_feed()
        epoch, micro_steps = self._place or place
        return min(epoch, epochs - 1), micro_steps  # a finished run may still owe its last evaluation

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and getattr(self.args, "sync_ref_model", False):
            load_reference(self, Path(checkpoint))

    def _run_epoch(self, **loop: Any) -> None:
        loader, epoch, checkpoint = loop["train_dataloader"], loop["epoch"], loop["resume_from_checkpoint"]
        if isinstance(self.train_dataset, IterableDataset):
            self._feed = self._feed or Feed(loader, self._stream, self.args)
            self._feed.start_epoch()
        elif hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)  # on several ranks, the loader that skips batches does not pass it to the sampler
        if not checkpoint or epoch != loop["epochs_trained"]:
            return super()._run_epoch(**loop)

        self._return_to_place(checkpoint, Place(epoch, loop["steps_trained_in_current_epoch"]), loop["steps_in_epoch"])
        self._evaluate_if_owed(checkpoint, loop)
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            self.control.should_training_stop = True
            return None
        # To skip batches of a table, Transformers starts its loader, which draws a number. Then it loads the state.
        generators, skips = RandomState(self.args), not self._feed
        with replaced(self.__dict__, _load_rng_state=lambda _: generators.restore() if skips else None):
            return super()._run_epoch(**loop)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        samples = super().get_batch_samples(self._feed.epoch if self._feed else epoch_iterator, *args, **kwargs)
        if is_overridden(self, "training_step"):  # which may start its passes in a way of its own
            self._begin_passes()
        return samples

    def compute_loss_context_manager(self) -> Any:
        if self.model.training:
            self._begin_passes()
        return super().compute_loss_context_manager()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._note_finished_step()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._note_finished_step()  # with the step's own log
        return super()._evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Transformers writes it under `STAGING`. Uploading it and removing older ones wait until it has its name."""
        args, state, wait = self.args, self.state, self.accelerator.wait_for_everyone
        folder, self._saved_step = Path(self._get_output_dir(trial)), state.global_step
        final = folder / f"checkpoint-{state.global_step}"
        staged = final if self._base_adds_files() else folder / STAGING / final.name
        elsewhere = {"_get_output_dir": lambda trial: str(staged.parent), "_push_from_checkpoint": lambda _: None}
        with checkpoints.saving(final.name, folder):
            wait()  # a rank that has raised never comes, and may be saving by itself
            if args.local_process_index == 0:
                shutil.rmtree(folder / STAGING, ignore_errors=True)  # what a killed run has left
            wait()
            with replaced(self.__dict__, **elsewhere):
                super()._save_checkpoint(model, trial)
            best = folder / f"checkpoint-{state.best_global_step}"
            if best == final or best.exists():
                state.best_model_checkpoint = str(best)
            self._complete_checkpoint(staged)
            wait()  # each rank writes files of its own
            with self.accelerator.main_process_first():  # a node that does not share the folder has its own to move
                if args.local_process_index == 0 and staged.exists():
                    checkpoints.list_contents(staged)
                    if staged != final:
                        checkpoints.publish(staged, folder)
                        checkpoints.remove_old_checkpoints(final, args.save_total_limit, state.best_model_checkpoint)
            wait()
        if args.push_to_hub:
            self._push_from_checkpoint(str(final))

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        fp8.save_record(Policy(self.model), output_dir or self.args.output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        for write in self._rank_writers():
            write(Path(output_dir))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self._load_own_state(checkpoint)

    def _load_best_model(self) -> None:
        if self._steps:
            self._steps.latest = None
        if not self._load_published_form(self.state.best_model_checkpoint):
            super()._load_best_model()
        self._rollouts.next_version()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        weights.check_complete(self.model, load_result.missing_keys)
        super()._issue_warnings_after_load(load_result)

    # What we add to a checkpoint.

    def _own_writers(self) -> list[Writer]:
        """Returns those for this rank's state, as it is now."""
        needs_batch = is_inside_batch(self) and not can_save_batch(self)
        groups = self._rollouts.carry_over.writers(self.state.global_step, needs_batch)
        writers = [*self._dynamic_sampling.writers(), *groups]
        if self.sampler:
            name, state = _SAMPLER_STATE.format(self.args.process_index), json.dumps(self.sampler.state_dict())
            writers.append(lambda checkpoint: (checkpoint / name).write_text(state))
        return writers

    def _load_own_state(self, checkpoint: str | None) -> None:
        """Given None, it returns to the state of a new run."""
        self._dynamic_sampling.load(checkpoint)
        self._rollouts.carry_over.load(checkpoint)
        if not (self.sampler and checkpoint):
            return
        if (file := Path(checkpoint, _SAMPLER_STATE.format(self.args.process_index))).exists():
            self.sampler.load_state_dict(json.loads(file.read_text()))
        else:  # TRL's own, or one of fewer ranks: use streams that no earlier step had
            self.sampler.load_state_dict(self.sampler.state_dict() | {"calls": self.state.global_step << 32})

    def _complete_checkpoint(self, checkpoint: Path) -> None:
        """Called on every rank once Transformers has written its files, and before the checkpoint gets its name."""
        if getattr(self.args, "sync_ref_model", False) and not self.args.save_only_model:
            save_reference(self, checkpoint)
        if not self.args.should_save:
            return
        self.state.save_to_json(str(checkpoint / "trainer_state.json"))
        if stream := self._stream_state():
            data_order.save(checkpoint, self.args, self.train_dataset, {"stream": stream})
        elif isinstance(self.train_dataset, Dataset):
            rows = self._table_keys() if self.is_in_train else data_order.table_keys(self.train_dataset)
            data_order.save(checkpoint, self.args, self.train_dataset, {"rows": rows})

    # What follows overrides nothing.

    def _load_published_form(self, checkpoint: str) -> bool:
        """Returns whether it has loaded the weights. FSDP and DeepSpeed have files of their own."""
        is_plain = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if is_needed := is_plain and weights.is_in_published_form(self.model, checkpoint):
            weights.load_published_form(self.model, checkpoint)
        return is_needed

    def _find_place(self, checkpoint: Path) -> Place | None:
        """Raises `ValueError` if going on from the checkpoint would repeat or skip prompts. It consumes no row."""
        args, data = self.args, self.train_dataset
        if args.ignore_data_skip:
            return None
        self._rollouts.carry_over.check(checkpoint)
        if damage := checkpoints.find_damage(checkpoint, needs_optimizer=False):
            raise ValueError(f"{checkpoint} cannot be resumed: {damage}. Name another checkpoint.")
        for name in checkpoints.missing_files(checkpoint):
            if name.startswith(_FILES_OF_THE_PLACE):
                data_order.refuse(checkpoint, f"it has lost its {name}")
            logger.warning("%s has lost its %s, so that part of the run starts again.", checkpoint, name)
        state = checkpoints.read_state(checkpoint)
        if isinstance(data, IterableDataset):
            first_key = self._stream.first_key() if self._stream else None
            place = data_order.place_in_stream(checkpoint, state, args, data, first_key)
        else:
            place = data_order.place_in_table(checkpoint, state, args, data, len(self.get_train_dataloader()))
        check_batch(checkpoint, args)
        return place

    def _return_to_place(self, checkpoint: str, place: Place, epoch_length: int) -> None:
        micro_steps = 0 if self._feed else place.epoch * epoch_length + place.micro_steps
        if self._feed and self._place:
            record = data_order.load(Path(checkpoint))
            micro_steps = self._feed.replay(checkpoint, place, record and record["stream"])
        batch = load_batch(self, Path(checkpoint)) if self._place else None
        self._has_restored_batch = all(gather_object([batch is not None]))
        start_at(self, micro_steps, batch if self._has_restored_batch else None)
        self._first_batch = micro_steps // micro_steps_per_batch(with_groups(self.args)) + self._has_restored_batch
        self._load_rng_state(checkpoint)

    def _evaluate_if_owed(self, checkpoint: str, loop: dict[str, Any]) -> None:
        """An error, a signal or the order of Transformers' loop may have put the save before the evaluation."""
        step, flow = self.state.global_step, DefaultFlowCallback()
        logs = [entry for entry in checkpoints.read_state(Path(checkpoint))["log_history"] if entry.get("step") == step]
        due = flow.on_step_end(self.args, self.state, TrainerControl())
        if due.should_training_stop or (self._place and self._place.micro_steps == 0):
            due = flow.on_epoch_end(self.args, self.state, due)
        if due.should_evaluate and not any(name.startswith("eval_") for entry in logs for name in entry):
            self.control.should_evaluate, self.control.should_save = True, due.should_save
            rest = (loop[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time"))
            self._maybe_log_save_evaluate(self._tr_loss, None, *rest)

    def _close_feed(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed = None

    def _stream_state(self) -> dict[str, Any] | None:
        return self._feed.state() if self._feed else None

    def _base_adds_files(self) -> bool:
        """A subclass of TRL's trainer that ours is mixed into expects the checkpoint under its name at once."""
        bases = type(self).__mro__[type(self).__mro__.index(Resuming) + 1 :]
        homes = (base.__module__ for base in bases if "_save_checkpoint" in vars(base))
        return not all(home.startswith(("trl.", "transformers.")) for home in homes)

    def _begin_passes(self) -> None:
        if self._steps and not self._survives_failed_pass:
            self._steps.latest = None

    def _note_finished_step(self) -> None:
        if self._steps and self._steps.latest:
            self._steps.note()

    def _rank_writers(self) -> list[Writer]:
        batch = [batch_writer(self)] if can_save_batch(self) else []
        return [*batch, *self._own_writers()]

    def _snapshot(self) -> Snapshot:
        state = copy.copy(self.state)
        state.log_history = state.log_history[:]
        writers = [RandomState(self.args).write, *self._rank_writers()]
        return Snapshot(state, changing_attributes(self), self._stream_state(), writers)

    @contextmanager
    def _keeping_finished_steps(self, trial: Any) -> Iterator[None]:
        """If training raises, the last finished step is saved before the error goes on."""
        args, steps = self.args, FinishedSteps(self._snapshot)
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or Policy(self.model).is_sharded
        is_sharded |= bool(getattr(self.accelerator.parallelism_config, "tp_enabled", False))
        # A failed pass leaves a sharded model half gathered, and DeepSpeed steps inside the backward pass.
        survives = not (is_sharded or acts_in_backward(self.model, args.optim))
        ranks = Ranks(args, steps) if args.world_size > 1 else None
        sync_reference_first(self)
        with ExitStack() as stack:
            stack.enter_context(replaced(self.__dict__, _steps=steps, _survives_failed_pass=survives))
            stack.enter_context(steps.following(self.callback_handler))
            if ranks and not is_sharded:
                stack.enter_context(ranks.answering())
            try:
                yield
            except (Exception, SystemExit):
                try:
                    self._rescue(steps.latest, ranks, is_sharded, trial)
                except Exception as failure:  # it must not take the place of the error that ended training
                    logger.warning("The last finished step could not be saved: %s", failure)
                raise

    def _rescue(self, snapshot: Snapshot | None, ranks: Ranks | None, is_sharded: bool, trial: Any) -> None:
        if snapshot and snapshot.state.global_step == self._saved_step:
            snapshot = None
        if snapshot and not all(map(is_finite, self.model.parameters())):
            snapshot = None  # it would be resumed from, and might push out the last good checkpoint
        if ranks and is_sharded:
            if ranks.have_all_raised(snapshot.state.global_step if snapshot else None) and snapshot:
                self._save_snapshot(snapshot, snapshot.write_rank_state, trial)
            elif snapshot:
                logger.warning("The last finished step is not saved: the model is sharded, and only some ranks raised.")
        elif ranks:
            with ranks.first_to_raise() as is_first:
                if is_first and snapshot:
                    with ranks.as_only_process(self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
                        self._save_snapshot(snapshot, partial(ranks.collect_states, snapshot.state.global_step), trial)
        elif snapshot:
            self._save_snapshot(snapshot, snapshot.write_rank_state, trial)

    def _save_snapshot(self, snapshot: Snapshot, write_rank_states: Any, trial: Any) -> None:
        stand_ins = {
            "state": snapshot.state, "_stream_state": lambda: snapshot.stream, "_save_rng_state": write_rank_states,
            "_push_from_checkpoint": lambda _: None,
        }  # fmt: skip
        with replaced(self.__dict__, **stand_ins, **snapshot.attributes):
            self._save_checkpoint(self.model_wrapped, trial)
        if self.args.should_save:
            checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{snapshot.state.global_step}")
            logger.warning("Training has raised an error. Its last finished step is saved in %s.", checkpoint)
