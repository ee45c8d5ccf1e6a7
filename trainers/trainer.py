"""One training step: each of TRL's hooks that we override, once, in the order in which they are called.

A hook does little but pass its call on. `Rollouts` makes a batch's completions, `Update` runs its passes, and TRL's
own code does all between. The hooks for saving and resuming are in `checkpoints/hooks.py`.
"""

from contextlib import nullcontext
from typing import Any

from rollout.config import RolloutConfig, fp8_setting
from rollout.managed import ManagedSampler
from rollout.memory.heap import heap_frozen
from rollout.memory.needs import TrainingNeeds
from rollout.model.policy import Policy
from rollout.ranks.activity import activity
from trainers.checkpoints.hooks import Resuming
from trainers.checkpoints.hub_token import hide_hub_token
from trainers.compat import backend, state
from trainers.compat.arguments import Arguments
from trainers.compat.batches import Examples, MicroBatch
from trainers.compat.configs import is_distillation
from trainers.compat.phases import Phases, sharing_images, tokenize_each_once
from trainers.compat.token_loss import TokenLossFunc, check_token_loss, token_loss
from trainers.data.loaders import for_loader, hold_stream, keep_queue_in_order
from trainers.generation.agents import AgentFunc, agent_reward, check_agent
from trainers.generation.dynamic_sampling import DynamicSampling
from trainers.generation.rollouts import Rollouts
from trainers.generation.sampling_masks import DenseMasks, SamplingMasks
from trainers.generation.several_rows import without_folds
from trainers.generation.starting import start_generation
from trainers.metrics import StepClock
from trainers.setup import fp8
from trainers.setup.choice import choose
from trainers.setup.guards import Warnings
from trainers.setup.media import check_media
from trainers.setup.memory import needs_of
from trainers.setup.prompts import Prompts
from trainers.setup.settings import translate, uses_server
from trainers.setup.summary import describe_job, summarise
from trainers.setup.tokenizers import choose_reward_tokenizers, choose_tokenizer
from trainers.setup.wrapping import CompilingAfterSharding, check_wrapped, training_on_ranks
from trainers.update.plain import TrlUpdate
from trainers.update.update import Update


class Trainer(Resuming):
    """It goes before any of TRL's trainers among the bases of a class."""

    config_class: type
    sampler: ManagedSampler | None = None
    """None where TRL generates by itself, as it does in server mode."""
    token_loss_func: TokenLossFunc | None = None
    agent_func: AgentFunc | None = None
    model_wrapped: Any
    _asked: RolloutConfig | None = None  # before the model is known

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = Arguments(self, super().__init__, args, kwargs)
        is_ours = arguments.config is not None and not uses_server(arguments.config)
        if is_ours:
            self._asked = translate(arguments.config).config  # refuses bad settings before a model is loaded
        if self.agent_func is not None:
            check_agent(self.agent_func)
            arguments["reward_funcs"] = arguments["reward_funcs"] or [agent_reward]  # TRL wants at least one
        self._stream = hold_stream(arguments)
        choose_tokenizer(arguments)
        with (
            backend.without_backend(arguments.config) if is_ours else nullcontext(),
            fp8.loading(arguments.config, arguments["model"], kwargs.get("peft_config")),
        ):
            super().__init__(*arguments.args, **arguments.kwargs)
        hide_hub_token(self.args)
        choose_reward_tokenizers(self)
        if self.token_loss_func is not None:
            check_token_loss(self, self.token_loss_func)

        choice = None
        if not self.use_vllm:
            policy = Policy(self.model)
            if fp8_setting(self.args):
                fp8.check_job(policy, translate(self.args).config, self.accelerator.state)
            choice = choose(self.args, policy, self.processing_class, self.accelerator.state)
            fp8.quantize_if_asked(policy, self.args)
        has_sampler = bool(choice and not choice.why_trl_generates)
        masks = SamplingMasks.for_model(self.model) if choice else DenseMasks(0)
        self._warnings = Warnings(self.args)
        self._clock = StepClock(state.metrics_of(self, "train"))
        self._compiling = CompilingAfterSharding(self.accelerator)
        self._rollouts = Rollouts(self, Trainer, masks, self._clock, self._warnings)
        self._prompts = Prompts(self, has_sampler, self._stream.first_row() if self._stream else {})
        self._dynamic_sampling = DynamicSampling(self.args)
        self._update = (TrlUpdate if is_distillation(self.args) else Update)(self, self._prompts.lengths, masks)
        self.add_callback(self._clock)
        self.callback_handler.callbacks.insert(0, self._rollouts.callback)
        with self._prompts.fixed_rotary(self):
            choice = start_generation(self, choice)
        self._update.fit_memory()
        self.accelerator.print(summarise(self.sampler, choice, self._describe_update(), self._prompts.rotary_note))

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The constructor calls it. A base that is to be in FP8 is quantised on its way."""
        if self._asked and self._asked.quantization and (policy := Policy(model)).device.type != device.type:
            fp8.check_job(policy, self._asked, self.accelerator.state)
            fp8.quantize_if_asked(policy, self.args)
        super()._move_model_to_device(model, device)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._warnings.before_training(self)
        self._rollouts.next_version()
        keep_queue_in_order(self, self._stream)
        try:
            with (
                activity.noting_errors(),
                self._prompts.fixed_rotary(self),
                self._compiling.preparing(),
                training_on_ranks(self.accelerator, self.model, self.model_wrapped) as self.model_wrapped,
                self._resuming(resume_from_checkpoint, trial) as checkpoint,
            ):
                output = super().train(checkpoint, trial, *args, **kwargs)
        finally:
            self._rollouts.clear()
            self._update.clear()
            self._prompts.report_dropped("train")
        self._warnings.after_training()
        return output

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._get_dataloader(for_loader(dataset, self.args, kwargs.get("is_training")), *args, **kwargs)

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs one micro-batch."""
        check_wrapped(self.accelerator, self.model_wrapped)
        self._rollouts.finish_open_requests()
        with heap_frozen(), self._update.stepping(model):
            loss = super().training_step(self._compiling.for_step(model), *args, **kwargs)
        self._rollouts.next_version()  # DeepSpeed and some optimizers step inside the backward pass
        self._after_training_step()
        return loss

    def _prepare_inputs(self, generation_batch: Any) -> MicroBatch:
        """Returns the next micro-batch. Before the first of a batch, TRL makes that batch, with the hooks below."""
        before = state.micro_batches(self)
        self._use_restored_batch()
        inputs = super()._prepare_inputs(self._rollouts.next_inputs(generation_batch))
        if (batches := state.micro_batches(self)) and batches is not before:
            self._update.plan(batches)
        return inputs

    def _generate_and_score_completions(self, inputs: Examples) -> MicroBatch:
        make_batch = super()._generate_and_score_completions
        self._update.before_batch()
        with heap_frozen():  # as it is already in a training step, but not in an evaluation
            if self._dynamic_sampling.is_on and state.mode(self) == "train":
                phases, data = Phases(self, make_batch, around=self._rollouts.round), self._feed or self.train_dataset
                batch, scores = self._dynamic_sampling.make_batch(self, phases, inputs, data)
            else:
                with self._rollouts.round(inputs):
                    batch = make_batch(inputs)
                scores = self._rollouts.current.scores
        self._rollouts.leave_out_failed(batch, scores)
        self._update.after_batch(batch)
        return batch

    def _generate(self, prompts: list[Any]) -> Any:
        """TRL tokenizes the prompts, asks `vllm_generation` for their completions, and runs any tools."""
        self._update.release()
        with self._rollouts.sampling(prompts), self._rollouts.reading_episodes():
            output = super()._generate(sharing_images(self, prompts))
        self._prompts.check_rotary(self._rollouts.current.rows_of(output))
        return self._rollouts.check(output)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        check_media(self, prompts)
        self._rollouts.current.check_order(prompts)
        return tokenize_each_once(self, super()._tokenize_prompts, prompts)

    def _tool_call_loop(self, *columns: Any, **named: Any) -> Any:
        return self._rollouts.tool_loop(super()._tool_call_loop, columns, named)

    def _calculate_rewards(self, inputs: Examples, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        arguments = inputs, prompts, completions, without_folds(completion_ids_list)
        with self._rollouts.rewarding(*arguments):
            scores = super()._calculate_rewards(*arguments)
        return self._rollouts.settle(scores)

    def compute_loss(self, model: Any, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Any:
        """The update has TRL compute its loss on each pass that is planned for this micro-batch."""
        trl_loss = super().compute_loss
        return self._update.loss(model, inputs, lambda rows: trl_loss(model, rows, *args, **kwargs))

    def _compute_loss(self, model: Any, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Any:
        if self.token_loss_func:
            return token_loss(self, model, inputs)
        return super()._compute_loss(model, inputs, *args, **kwargs)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL calls it in the loss, and on a whole batch for the old policy and the reference."""
        trl_score = super()._get_per_token_logps_and_entropies
        if "_update" not in vars(self):  # a subclass scores in its constructor
            return trl_score(model, *args, **kwargs)
        return self._update.score(trl_score, model, *args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        self._rollouts.finish_open_requests()
        if getattr(self, "log_completions", False):
            state.make_calls_printable(self)
        super().log(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not self.eval_dataset:
            eval_dataset = self._prompts.fit(self, eval_dataset, "eval")
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each of its batches goes through the hooks above, from `_prepare_inputs` on."""
        self._rollouts.finish_open_requests()
        self._rollouts.next_version()
        awake = self.sampler.awake() if self.sampler else nullcontext()
        try:
            with self._prompts.fixed_rotary(self), self._compiling.preparing(), awake:
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self._prompts.report_dropped("eval")
            if "schedule_free" in self.args.optim:  # such an optimizer evaluates other weights than it trains
                self._rollouts.next_version()

    # What follows overrides nothing.

    def _training_needs(self) -> TrainingNeeds:
        """The sampler asks for them whenever it starts an engine."""
        return needs_of(self, self._update.budget, self._prompts.long_factors)

    def _describe_update(self) -> str:
        return "\n".join(filter(None, [describe_job(self), self._update.describe()]))
