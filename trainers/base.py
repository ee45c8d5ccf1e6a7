"""The hooks that make any of TRL's trainers sample through the sampler, in the order in which a step calls them."""

import json
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin

from rollout.errors import ModelNotServed
from rollout.images import media_bans
from rollout.managed import ManagedSampler
from rollout.memory.needs import TrainingNeeds
from rollout.model.check import Draw
from rollout.model.policy import Policy
from rollout.model.rotary import fixed_frequencies, longrope_switch
from rollout.model.tokenizers import default_for_mistral, with_text_tokenizer
from rollout.ranks.activity import activity
from trainers import metrics
from trainers.checkpoints.hooks import ResumingTrainer
from trainers.compat import state as trl_state
from trainers.compat import trl as trl_compat
from trainers.compat.state import Writer
from trainers.config import Settings, added, translate, uses_server
from trainers.data.streams import Stream, Unsharded
from trainers.generation.backend import Generation
from trainers.packed.budget import Budget, Lengths
from trainers.replacing import replaced
from trainers.setup.choice import Choice, choose, choose_again, summarise
from trainers.setup.constraints import cell_constraint, check_constrained_run
from trainers.setup.guards import Warnings
from trainers.setup.memory import measure_lengths, stream_lengths, training_needs
from trainers.setup.overlong import PromptLimit, model_context
from trainers.setup.wrapping import CompilingAfterSharding, check_wrapped, training_on_ranks


class BaseTrainer(ResumingTrainer):
    sampler: ManagedSampler | None = None
    """None where TRL generates by itself, as it does in server mode."""
    _config_class: type
    _long_factors: bool | None = None
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any
    eos_token_ids: list[Any]
    use_vllm: bool
    model_wrapped: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = list(args)
        config = trl_compat.find_config(super().__init__, given, kwargs, self._default_config)
        is_ours = config is not None and not uses_server(config)
        if is_ours:
            translate(config)  # refuses bad settings before a model is loaded
        self._hold_stream(config, given, kwargs)
        self._choose_tokenizer(config, given, kwargs)
        # TRL has no hook for its backend, so it is kept from building one.
        with replaced(vars(config), use_vllm=False) if is_ours else nullcontext():
            super().__init__(*given, **kwargs)

        for at, reward in enumerate(getattr(self, "reward_funcs", [])):
            self.reward_processing_classes[at] = with_text_tokenizer(self.reward_processing_classes[at], reward)
        self._warnings, self._clock = Warnings(self.args), metrics.StepClock(self._metrics["train"])
        self.add_callback(self._clock)
        self._compiling = CompilingAfterSharding(self.accelerator)
        policy, state = Policy(self.model), self.accelerator.state
        choice = None if self.use_vllm else choose(self.args, policy, self.processing_class, state)
        by_trl = not choice or choice.why_trl_generates
        own_context = self.args.vllm_max_model_length
        context = (own_context or model_context(policy.config)) if by_trl else policy.context_length(own_context)
        self._limits: dict[str, list[PromptLimit]] = {"train": [], "eval": []}
        self._fit_datasets(context)
        lengths = self._expected_lengths(context or 1 << 15)
        rotary = None if by_trl else self._choose_rotary_factors(policy, lengths)
        self._prepare_update(policy, lengths)
        with self._fixed_rotary():
            choice = self._start_generation(choice)
        lines = [summarise(self.sampler, choice, self._describe_update()), rotary]
        self.accelerator.print("\n".join(filter(None, lines)))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        weights = getattr(self, "reward_weights", None)
        self._warnings.before_training(self.model, self.train_dataset, weights, self.optimizer is not None)
        self._mark_stale()
        try:
            with (
                activity.noting_errors(),
                self._fixed_rotary(),
                self._compiling.preparing(),
                training_on_ranks(self.accelerator, self.model, self.model_wrapped) as model,
            ):
                self.model_wrapped = model
                output = super().train(*args, **kwargs)
        finally:
            self._mark_stale()
            self._report_dropped("train")
        self._warnings.after_training()
        return output

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        check_wrapped(self.accelerator, self.model_wrapped)
        self._finish_open_requests()
        loss = super().training_step(self._compiling.for_step(model), *args, **kwargs)
        self._mark_stale()
        if self.is_fsdp_enabled and getattr(self.args, "sync_ref_model", False):
            trl_state.reshard_reference(self)
        return loss

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self._clock.enter("rollout")
        if column := added(self.args, "constraint_column"):
            self.vllm_generation.constraints = [cell_constraint(row[column], column, n) for n, row in enumerate(inputs)]
        return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        with nullcontext() if self.sampler and self.vllm_generation.finished else self._rollout():
            output = super()._generate(prompts)
        if self.sampler:
            output = self._check_and_record(output)
        self._clock.enter("update")
        return output

    def log(self, *args: Any, **kwargs: Any) -> None:
        self._finish_open_requests()
        super().log(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not self.eval_dataset:
            eval_dataset = self._fit_prompts(eval_dataset, "eval")
        return super().get_eval_dataloader(eval_dataset)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        is_repeated = trl_compat.micro_steps_per_batch(trl_compat.with_groups(self.args)) > 1
        is_shared = isinstance(dataset, IterableDataset) and self.args.world_size > 1
        if kwargs.get("is_training") and is_shared and is_repeated:
            dataset = Unsharded(dataset)
        return super()._get_dataloader(dataset, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_open_requests()
        self._mark_stale()
        try:
            awake = self.sampler.awake() if self.sampler else nullcontext()
            with self._fixed_rotary(), self._compiling.preparing(), awake:
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self._report_dropped("eval")
            if "schedule_free" in self.args.optim:  # such an optimizer evaluates other weights than it trains
                self._mark_stale()

    def _own_writers(self) -> list[Writer]:
        if not self.sampler:
            return []
        name, state = self._state_file("").name, json.dumps(self.sampler.state_dict())
        return [lambda checkpoint: (checkpoint / name).write_text(state)]

    def _load_own_state(self, checkpoint: str | None) -> None:
        if self.sampler and checkpoint and (file := self._state_file(checkpoint)).exists():
            self.sampler.load_state_dict(json.loads(file.read_text()))
        elif self.sampler and checkpoint:  # TRL's own, or one of fewer ranks: use streams that no earlier step had
            self.sampler.load_state_dict(self.sampler.state_dict() | {"calls": self.state.global_step << 32})

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        # Beside other adapters, such as the reference that TRL adds, Transformers leaves out the default one.
        adapters = getattr(self.model, "peft_config", {})
        is_saved = Path(resume_from_checkpoint, "adapter_config.json").exists() and not self.is_fsdp_enabled
        if is_saved and "default" in adapters and len(adapters) > 1:
            self.model.load_adapter(resume_from_checkpoint, "default", is_trainable=True)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._mark_stale()

    # What each trainer says of its own update.

    def _prepare_update(self, policy: Policy, lengths: Lengths) -> None:
        """Called before the sampler starts."""
        raise NotImplementedError

    def _describe_update(self) -> str:
        raise NotImplementedError

    def _training_needs(self) -> TrainingNeeds:
        raise NotImplementedError

    def _check_and_record(self, output: Any) -> Any:
        """Has `_check` look at the draws of a rollout. Returns what TRL should see of it."""
        raise NotImplementedError

    # What follows overrides nothing.

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @contextmanager
    def _rollout(self) -> Iterator[None]:
        """Collective. Inside, the sampler is awake and holds the current weights, if there is a sampler."""
        if self._mode == "train":
            self._mark_stale()  # whatever a callback or a subclass did
        # A job of many ranks finds out only now, and a callback may have changed how it samples.
        while self.sampler and (error := self.sampler.verify() or self.vllm_generation.objection()):
            self._fall_back(self.vllm_generation.settings, error)
        if not self.sampler:
            yield
            return
        with self.vllm_generation.rollout(self._mode == "train"):
            if self.vllm_generation.has_new_stops:
                self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, trl_compat.AnyLastToken()]))
            self._warnings.before_rollout(self.max_completion_length, self.sampler.default_sampling.max_tokens)
            self._last_loaded_step = self.state.global_step  # or TRL would sync again
            yield

    def _default_config(self, model_name: str) -> Any:
        return self._config_class(f"{model_name.split('/')[-1]}-{self._name}")

    def _finish_open_requests(self) -> None:
        """A callback or a reward may leave some. Under the Transformers decoder they also flip `model.training`."""
        if self.sampler:
            self.sampler.finish_open_requests()

    def _mark_stale(self) -> None:
        if self.sampler:
            self.sampler.mark_stale()

    def _state_file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"sampler_state_{self.args.process_index}.json")

    def _hold_stream(self, config: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """If the training data among a constructor's arguments is a stream, a `Stream` takes its place there."""
        is_positional = len(args) > 3 and args[2] is config
        data = args[3] if is_positional else kwargs.get("train_dataset")
        if config is None or not isinstance(data, IterableDataset):
            return
        check_constrained_run(added(config, "constraint_column"), None, None, data)  # its columns are known only here
        self._stream = Stream(data, config)
        if is_positional:
            args[3] = self._stream.dataset
        else:
            kwargs["train_dataset"] = self._stream.dataset

    def _expected_lengths(self, context: int) -> Lengths:
        if not isinstance(self.train_dataset, IterableDataset):
            return measure_lengths(self.args, self.train_dataset or [], self.processing_class, context)
        first_row = self._stream.first_row() if self._stream else {}
        return stream_lengths(self.args, first_row, self.processing_class, context)

    def _fit_datasets(self, context: int | None) -> None:
        self._context = context
        self.train_dataset = self._fit_prompts(self.train_dataset, "train")
        self.eval_dataset = self._fit_prompts(self.eval_dataset, "eval")

    def _fit_prompts(self, data: Any, mode: str) -> Any:
        if not self._context or getattr(self, "rollout_func", None):  # which makes its own token ids
            return data
        limit = self._prompt_limit(self._context)
        data = limit.apply(data, "the training data" if mode == "train" else "the evaluation data")
        if limit.streams:
            self._limits[mode].append(limit)
        return data

    def _prompt_limit(self, context: int) -> PromptLimit:
        template = {
            "tools": trl_state.tools_by_environment(self),
            "chat_template": getattr(self, "chat_template", None),
        }
        return PromptLimit(self.args, self.processing_class, context, template)

    def _choose_rotary_factors(self, policy: Policy, lengths: Lengths) -> str | None:
        """Returns the line that tells the user, if the model has LongRoPE."""
        self._long_factors = False
        if not (switch := longrope_switch(policy.config)):
            return None
        prompt = self._prompt_limit(switch).longest({"train": self.train_dataset, "eval": self.eval_dataset})
        prompt = prompt if isinstance(self.train_dataset, Dataset) else max(prompt, lengths.longest_prompt)
        longest = min(prompt + lengths.completion, self._context or 1 << 30)
        self._long_factors = longest > switch
        kind = "long" if self._long_factors else "short"
        return f"LongRoPE keeps to its {kind} factors: rows may reach {longest} tokens, and it switches at {switch}."

    def _fixed_rotary(self) -> AbstractContextManager[None]:
        models = [self.model, getattr(self, "ref_model", None)]
        if self._long_factors is None:  # TRL generates, and its rows may pass the context
            return nullcontext()
        return fixed_frequencies(filter(None, models), self._long_factors)

    def _choose_tokenizer(self, config: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Among a constructor's arguments, Mistral's own tokenizer class gives way to the usual one."""
        is_positional = len(args) > 5 and args[2] is config
        given, model = (
            args[5] if is_positional else kwargs.get("processing_class"),
            args[0] if args else kwargs.get("model"),
        )
        revision = (getattr(config, "model_init_kwargs", None) or {}).get("revision")
        chosen = default_for_mistral(model, revision) if given is None else with_text_tokenizer(given, model)
        if is_positional:
            args[5] = chosen
        elif chosen is not given:
            kwargs["processing_class"] = chosen

    def _report_dropped(self, mode: str) -> None:
        for limit in self._limits[mode]:
            limit.report_streams()

    def _needs_with(self, others: list[Any], budget: Budget) -> TrainingNeeds:
        """`others` are the models beside the policy."""
        models = [one for one in (self.model, *others) if isinstance(one, torch.nn.Module)]
        optimizer = partial(getattr, weakref.proxy(self), "optimizer")  # the plan must not keep the trainer alive
        args, evaluates = trl_compat.with_groups(self.args), self.eval_dataset is not None
        needs = training_needs(args, self.accelerator.state, models, optimizer, budget, evaluates)
        return replace(needs, long_factors=self._long_factors)

    def _check(self, draws: list[Draw]) -> torch.Tensor:
        """Checks the latest rollout against the policy, and logs it. Returns the gaps between their logprobs."""
        generation = self.vllm_generation
        gaps = generation.check(draws, torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None)
        metrics.log_rollout(self._metrics[self._mode], [stats for _, stats in generation.calls], gaps)
        return gaps

    def _start_generation(self, choice: Choice | None) -> Choice | None:
        """Returns the choice that could serve the model."""
        if choice and not choice.why_trl_generates:
            try:
                self._start_sampler(choice.settings)
            except ModelNotServed as error:
                return self._fall_back(choice.settings, error)
        return choice

    def _fall_back(self, failed: Settings, error: ModelNotServed) -> Choice | None:
        job = self.args, Policy(self.model), self.processing_class, self.accelerator.state
        choice, warning = choose_again(failed, error, *job)
        self._warnings.warn(warning)
        if old := self.sampler:
            old.close()
        self.sampler, self.use_vllm = None, False
        self.eos_token_ids = [token for token in self.eos_token_ids if isinstance(token, int)]
        chosen = self._start_generation(choice)
        if old and self.sampler:
            self.sampler.load_state_dict(old.state_dict())
        return chosen

    def _start_sampler(self, settings: Settings) -> None:
        own_rollout = getattr(self, "rollout_func", None)
        if settings.constrained:
            column = added(self.args, "constraint_column")
            check_constrained_run(column, self.tools, own_rollout, self.train_dataset, self.eval_dataset)
        banned = media_bans(self.model.config) if isinstance(self.processing_class, ProcessorMixin) else {}
        self.sampler = sampler = ManagedSampler(
            self.model, self.processing_class, settings.config, self._training_needs
        )
        try:
            config = partial(getattr, weakref.proxy(self), "generation_config")  # a callback may put another there
            self.vllm_generation = Generation(sampler, self.args, settings, config, banned, self._warnings.warn)
            if sampler.max_model_len != self._context:  # the KV cache holds less than the model could
                self._fit_datasets(sampler.max_model_len)
        except BaseException:  # its traceback would keep the engine alive
            sampler.close()
            raise
        ends = [
            *settings.sampling.stop_token_ids,
            *[trl_compat.AnyLastToken()] * bool(settings.sampling.stop or own_rollout),
        ]
        self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, *ends]))
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1
