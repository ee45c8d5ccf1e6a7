"""Starting a trainer's sampler, and falling back to another decoder, or to TRL's own generation."""

import weakref
from functools import partial
from typing import Any

from transformers import ProcessorMixin

from rollout.errors import ModelNotServed
from rollout.images import media_bans
from rollout.managed import ManagedSampler
from rollout.model.policy import Policy
from trainers.compat import backend
from trainers.generation.backend import Generation
from trainers.setup import staleness
from trainers.setup.choice import Choice, choose_again
from trainers.setup.constraints import check_constrained_run
from trainers.setup.settings import Settings, added


def start_generation(trainer: Any, choice: Choice | None) -> Choice | None:
    """Sets `trainer.sampler`, unless TRL generates. Returns the choice that could serve the model."""
    why_trl_generates = choice.why_trl_generates if choice else "it has a vLLM server or engine"
    if staleness.max_staleness(trainer.args):
        staleness.check_trainer(trainer, why_trl_generates)
    if agents := trainer._rollouts.agents:
        agents.check_trainer(trainer, why_trl_generates)
    if choice and not choice.why_trl_generates:
        try:
            _start_sampler(trainer, choice.settings)
        except ModelNotServed as error:
            return fall_back(trainer, choice.settings, error)
    return choice


def fall_back(trainer: Any, failed: Settings, error: ModelNotServed) -> Choice | None:
    """Raises `error` if the user has asked for what has failed."""
    job = trainer.args, Policy(trainer.model), trainer.processing_class, trainer.accelerator.state
    choice, warning = choose_again(failed, error, *job)
    trainer._warnings.warn(warning)
    if old := trainer.sampler:
        old.close()
    trainer.sampler = None
    backend.uninstall(trainer)
    chosen = start_generation(trainer, choice)
    if old and trainer.sampler:
        trainer.sampler.load_state_dict(old.state_dict())
    return chosen


def _start_sampler(trainer: Any, settings: Settings) -> None:
    own_rollout, processor = getattr(trainer, "rollout_func", None), trainer.processing_class
    if settings.constrained:
        column = added(trainer.args, "constraint_column")
        check_constrained_run(column, trainer.tools, own_rollout, trainer.train_dataset, trainer.eval_dataset)
    banned = media_bans(trainer.model.config) if isinstance(processor, ProcessorMixin) else {}
    trainer.sampler = sampler = ManagedSampler(trainer.model, processor, settings.config, trainer._training_needs)
    try:
        config = partial(getattr, weakref.proxy(trainer), "generation_config")  # a callback may put another there
        generation = Generation(sampler, trainer.args, settings, config, banned, trainer._warnings.warn)
        trainer._prompts.fit_datasets(trainer, sampler.max_model_len)  # the KV cache may hold less than the model
    except BaseException:  # its traceback would keep the engine alive
        sampler.close()
        raise
    backend.install(trainer, generation, settings.uses_importance_ratio)
    backend.count_as_ended(trainer, settings.sampling.stop_token_ids)
    if settings.sampling.stop or own_rollout:
        backend.count_as_ended(trainer, [backend.AnyLastToken()])
