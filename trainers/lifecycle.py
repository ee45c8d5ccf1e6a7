"""Keeping the sampler in step with its trainer through updates, evaluations and checkpoints."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rollout.ranks.activity import activity
from trainers.base import MixinBase
from trainers.seam import TrainerSampler


class SamplerLifecycle(MixinBase):
    sampler: TrainerSampler | None = None
    """None where TRL generates by itself, as it does in server mode."""

    def _weights_changed(self) -> None:
        self._last_loaded_step = -1
        if self.sampler:
            self.sampler._is_stale = True

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if self.sampler:
            self.sampler._is_stale = True
        return loss

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # TRL syncs when the step number moves. Weights also change between calls, and by loading a checkpoint.
        self._weights_changed()
        try:
            with activity.noting_errors():
                return super().train(*args, **kwargs)
        finally:
            self._weights_changed()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        swaps_weights = "schedule_free" in self.args.optim  # such an optimizer evaluates other weights than it trains
        if swaps_weights or not self.is_in_train:
            self._weights_changed()
        try:
            with self.sampler.awake() if self.sampler else nullcontext():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            if swaps_weights:
                self._weights_changed()

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(*args, **kwargs)
        self._weights_changed()

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._weights_changed()

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.sampler:
            self._state_file(output_dir).write_text(json.dumps(self.sampler.state_dict()))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self.sampler and checkpoint:
            if (file := self._state_file(checkpoint)).exists():
                self.sampler.load_state_dict(json.loads(file.read_text()))
            else:  # TRL's own checkpoint, or one of fewer ranks: go on from streams that no earlier step can have used
                self.sampler.load_state_dict(self.sampler.state_dict() | {"calls": self.state.global_step << 32})

    def _state_file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"sampler_state_{self.args.process_index}.json")
