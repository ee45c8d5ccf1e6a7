"""Putting the sampler under a TRL trainer."""

import json
import logging
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import ProcessorMixin

from rollout import RolloutSampler
from rollout.config import is_filtered
from trainers.arguments import Settings, translate, uses_server
from trainers.scoring import check_head
from trainers.seam import SamplerGeneration

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from trl import GRPOTrainer as _Trainer
else:
    _Trainer = object


class SamplerMixin(_Trainer):
    _config_class: type
    eos_token_ids: list[int]
    sampler: RolloutSampler | None = None
    """None where TRL generates by itself, as it does in server mode."""

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        if uses_server(args):
            super().__init__(model, reward_funcs, args, *others, **named)
            return
        settings = translate(args)
        # TRL has no hook for its backend, so it is kept from building one, and from reading vLLM's options as
        # Transformers'.
        hidden = args.use_vllm, args.generation_kwargs
        args.use_vllm, args.generation_kwargs = False, None
        try:
            super().__init__(model, reward_funcs, args, *others, **named)
        finally:
            args.use_vllm, args.generation_kwargs = hidden
        if reason := settings.needs_trl or self._why_sampler_cannot_serve(settings):
            if args.use_vllm:
                raise ValueError(f"`use_vllm=True` cannot be honoured, because {reason}.")
            logger.info("Generating with TRL's own Transformers path, because %s.", reason)
            self.generation_kwargs.update(args.generation_kwargs or {})
            self.generation_config.update(**(args.generation_kwargs or {}))
        else:
            self._install_sampler(settings)

    def _why_sampler_cannot_serve(self, settings: Settings) -> str | None:
        if isinstance(self.processing_class, ProcessorMixin):
            return "the model takes images"
        plugin = self.accelerator.state.deepspeed_plugin
        if settings.config.decoder == "transformers" and (self.is_fsdp_enabled or (plugin and plugin.zero_stage == 3)):
            return "the model is sharded and vLLM is not in use"
        return None

    def _install_sampler(self, settings: Settings) -> None:
        sampling = settings.sampling
        self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, *sampling.stop_token_ids]))
        if settings.corrects and is_filtered(sampling):
            check_head(self.model.config)
        if settings.config.decoder == "transformers":
            logger.info("Sampling with the Transformers decoder, without vLLM.")
        self.sampler = RolloutSampler(self.model, self.processing_class, settings.config)
        self.vllm_generation = SamplerGeneration(self.sampler, sampling, keeps_support=settings.corrects)
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1
        self.vllm_importance_sampling_correction = settings.corrects

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _generate(self, prompts: list[Any]) -> Any:
        if self.sampler is None:
            return super()._generate(prompts)
        generation = self.vllm_generation
        generation.begin_batch()
        with self.sampler.awake():
            output = list(super()._generate(prompts))
        output[_SAMPLING_MASK] = generation.end_batch(self._mode, output[_SAMPLING_MASK])
        totals: Counter[str] = Counter()
        for stats in generation.calls:
            totals.update({name: value for name, value in vars(stats).items() if isinstance(value, int)})
            totals.update({f"{phase}_seconds": seconds for phase, seconds in stats.seconds.items()})
        for name, value in totals.items():
            self._metrics[self._mode][f"rollout/{name}"].append(value)
        return tuple(output)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # TRL syncs when the step number moves. Weights also change between calls, and by loading a checkpoint.
        self._last_loaded_step = -1
        try:
            return super().train(*args, **kwargs)
        finally:
            self._last_loaded_step = -1

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._last_loaded_step = -1
        with self.sampler.awake() if self.sampler else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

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


_SAMPLING_MASK = 5  # its place in what `GRPOTrainer._generate` returns
