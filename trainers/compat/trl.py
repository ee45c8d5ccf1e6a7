"""TRL's private names and layouts, and what differs between its trainers. Each has a contract test."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback, TrainingArguments
from trl.chat_template_utils import parse_response
from trl.data_utils import is_conversational

from rollout.model.structure import homes

MicroBatch = dict[str, Any]
SCORER = "_get_per_token_logps_and_entropies"
# Every other loss is a mean over the micro-batch's rows, but for BNPO's, which is over its tokens.
NORMALISED_BY_WHOLE_BATCH = ("dapo", "cispo", "vespo")
_UPSTREAM = (
    "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "trl.trainer.distillation_trainer", "trl.extras.",
    "transformers.",
)  # fmt: skip


class Generated(NamedTuple):
    """What `GRPOTrainer._generate` returns. All but `extra_fields` have an item for each row, or none at all."""

    prompt_ids: Any
    completion_ids: Any
    tool_mask: Any
    completions: Any
    logprobs: Any
    sampling_mask: Any
    extra_fields: Any
    images: Any


class Loss(NamedTuple):
    """What a trainer's loss lets the update do with its rows."""

    kind: str | None
    has_kl: bool
    has_aux_loss: bool
    is_stock: bool  # no subclass has a hand in it
    is_separable: bool  # a weighted sum of one term for each row
    may_move_rows: bool  # between micro-batches
    may_split: bool  # a micro-batch into several backward passes
    leaves_weights: bool  # no code of a user's runs between the passes of a step
    limited_by: str | None


def describe_loss(trainer: Any, acts_in_backward: bool = False) -> Loss:
    """`acts_in_backward` says that the parameters have hooks. An optimizer adds its own only when training starts."""
    acts_in_backward |= any(name in trainer.args.optim for name in ("lomo", "layerwise"))
    kind = getattr(trainer, "loss_type", None)
    has_own_step, has_own_inputs = is_overridden(trainer, "training_step"), is_overridden(trainer, "_prepare_inputs")
    is_stock = not is_overridden(trainer, "compute_loss", "_compute_loss", SCORER)
    joins_rows = {
        "a subclass computes the loss or its logprobs": not is_stock,
        "the entropy bonus is a mean over each": getattr(trainer, "_entropy_bonus_enabled", False),
        "`top_entropy_quantile` ranks the tokens of each": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "the router has an auxiliary loss": trainer.aux_loss_enabled,
        "the optimizer or a hook acts in each backward pass": acts_in_backward,
    }
    fixes_rows = joins_rows | {
        "the BNPO loss is a mean over each. DAPO's is not": kind == "bnpo",
        "a subclass prepares them": has_own_inputs,
        "a subclass runs the training step": has_own_step,
    }
    separable, moves = (not any(limits.values()) for limits in (joins_rows, fixes_rows))
    limit = next((reason for reason, holds in fixes_rows.items() if holds), None)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    splits = separable and not (is_sharded or trainer.args.ddp_static_graph or has_own_step)
    substeps = {getattr(one.on_substep_end, "__func__", None) for one in trainer.callback_handler.callbacks}
    leaves_weights = is_stock and not (has_own_step or has_own_inputs or acts_in_backward)
    leaves_weights &= substeps <= {TrainerCallback.on_substep_end}
    has_kl, has_aux_loss = bool(trainer.beta), trainer.aux_loss_enabled
    return Loss(kind, has_kl, has_aux_loss, is_stock, separable, moves, splits, leaves_weights, limit)


def is_overridden(trainer: Any, *methods: str) -> bool:
    """By a user's subclass, on the instance, or by patching TRL's class."""
    return bool(vars(trainer).keys() & methods) or _is_overridden_in_class(trainer, *methods)


def keeps_rows(trainer: Any) -> bool:
    """Whether TRL's `_generate` returns the sampler's rows, in order. A stand-in on the instance comes only later."""
    has_own_turns = is_overridden(trainer, "_generate_single_turn", "_tool_call_loop")
    return not (trainer.rollout_func or has_own_turns or _is_overridden_in_class(trainer, "_generate"))


def keeps_inputs(trainer: Any, ours: type) -> bool:
    """Whether no subclass between `ours` and TRL's trainer can change the rows that a batch is made from."""
    start = type(trainer).__mro__.index(ours)
    return not _is_overridden_in_class(trainer, "_generate_and_score_completions", start=start)


def keeps_columns(trainer: Any, ours: type) -> bool:
    """Whether no subclass can change those rows on their way to the reward functions, either."""
    return keeps_inputs(trainer, ours) and not _is_overridden_in_class(trainer, "_calculate_rewards")


def _is_overridden_in_class(trainer: Any, *methods: str, start: int = 0) -> bool:
    found = (vars(owner).get(method) for owner in type(trainer).__mro__[start:] for method in methods)
    return not all(map(_is_known, filter(None, found)))


def _is_known(function: Any) -> bool:
    return all(home.startswith(_UPSTREAM) or home in _our_modules() for home in homes(function))


@cache
def _our_modules() -> set[str]:
    """Those that define our trainers. A user's module may have a name that begins as theirs do."""
    package = import_module("trainers")
    return {base.__module__ for name in package.__all__ for base in getattr(package, name).__mro__} - {"builtins"}


def coming_resets(trainer: Any, inputs: list[dict[str, Any]]) -> list[tuple[Any, dict[str, Any]]]:
    """The environment that TRL will take from its pool for each row, and what it will reset it with."""
    factories, resets, taken = trainer.environment_factories or {}, [], Counter[Any]()
    for row in inputs:
        name = row.get("environment") if factories and trainer._multi_environment else None
        if name not in factories:  # there is none, or TRL will refuse the row
            return []
        if taken[name] == len(pool := trainer._environment_pool[name]):
            pool.append(factories[name]())
        arguments = {key: value for key, value in row.items() if key != "environment" or not trainer._multi_environment}
        resets.append((pool[taken[name]], arguments))
        taken[name] += 1
    return resets


def _changed(trainer: Any, **attributes: Any) -> Any:
    """A shallow copy."""
    changed = object.__new__(type(trainer))
    vars(changed).update(vars(trainer), **attributes)
    return changed


def tool_result_encoder(trainer: Any, processor: Any) -> Callable[[list[Any]], list[int]]:
    """TRL renders a dummy chat with and without each result. This keeps the one without, which is half the work."""
    render, kept = processor.apply_chat_template, dict[str, Any]()

    def render_once(chat: list[Any], **options: Any) -> Any:
        if options.get("add_generation_prompt", True):
            return render(chat, **options)
        if (key := repr(chat)) not in kept:
            kept[key] = render(chat, **options)
        return kept[key]

    def encode(messages: list[Any]) -> list[int]:
        try:
            return quick._get_tool_suffix_ids(messages)
        except ValueError:  # some templates hold the date, which may have changed
            kept.clear()
            return quick._get_tool_suffix_ids(messages)

    quick = _changed(trainer, processing_class=copy.copy(processor))
    quick.processing_class.apply_chat_template = render_once
    return encode


def for_one_row(
    trainer: Any, row: int, wrap_tool: Callable[..., Any], generate: Callable[..., Any], encode: Callable[..., Any]
) -> Any:
    """The trainer as TRL's tool loop should see it, if the batch were this row alone."""
    alone = _changed(trainer, _generate_single_turn=generate, _get_tool_suffix_ids=encode)
    alone._sync_tool_dicts = [{name: wrap_tool(tool) for name, tool in trainer._sync_tool_dicts[row].items()}]
    alone._async_tool_dicts = [trainer._async_tool_dicts[row]]
    if trainer.environment_factories is not None:
        alone._batch_environments = [trainer._batch_environments[row]]
    return alone


def join_tool_loops(results: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """What the loop returns for a batch, from what it did for each row: lists by row, counts, or nothing."""
    return tuple(
        None if parts[0] is None else sum(parts) if isinstance(parts[0], int) else [one for (one,) in parts]
        for parts in zip(*results, strict=True)
    )


def group_size(trainer: Any) -> int:
    return trainer.num_generations if trainer.model.training else trainer.num_generations_eval


def micro_steps_per_batch(args: Any) -> int:
    """How many micro-batches are trained on between two rollouts. TRL's loader gives each batch that many times."""
    return args.steps_per_generation * args.num_iterations


def starts_batch(trainer: Any) -> bool:
    """Whether the next `_prepare_inputs` in training makes a new batch."""
    return trainer._buffered_inputs is None or trainer._step % micro_steps_per_batch(trainer.args) == 0


def as_completion(trainer: Any, prompts: list[Any], sampled: Any) -> Any:
    """A row without tools, as reward functions get it: text, or a chat's one message."""
    tokenizer = trainer._tokenizer
    if not is_conversational({"prompt": prompts[0]}):
        return sampled.text
    if getattr(tokenizer, "response_template", None) is None and getattr(tokenizer, "response_schema", None) is None:
        return [{"role": "assistant", "content": sampled.text}]
    return [parse_response(tokenizer, sampled.token_ids, prefix=sampled.prompt_token_ids, tools=trainer.tools)]


def reward_arguments(
    trainer: Any, inputs: list[Any], prompts: list[Any], rows: range, completions: list[Any], ids: list[list[int]]
) -> dict[str, Any]:
    """What TRL would give a reward function, if the batch were these rows alone. `log_extra` is left to the caller."""
    own = slice(rows.start, rows.stop)
    columns = inputs[0].keys() - {"prompt", "completion", "completion_ids"}
    arguments = {name: [row[name] for row in inputs[own]] for name in columns}
    arguments |= {"environments": trainer.environments[own]} if trainer.environments is not None else {}
    given = {"prompts": prompts[own], "completions": completions, "completion_ids": ids}
    return arguments | given | {"trainer_state": trainer.state, "log_metric": trainer._log_metric}


def is_grpo(args: Any) -> bool:
    """RLOO has no importance ratio, and carries no sampling mask to its loss."""
    return hasattr(args, "vllm_importance_sampling_correction")


def is_distillation(args: Any) -> bool:
    """Its loss is over whole distributions, so it holds however the tokens were drawn."""
    return hasattr(args, "teacher_model_name_or_path") and not hasattr(args, "num_generations")


def with_groups(args: Any) -> Any:
    """A config that says how batches are made as GRPO's does. Distillation draws once a prompt, for one step."""
    if not is_distillation(args):
        return args
    args, steps = copy.copy(args), args.gradient_accumulation_steps
    args.num_generations, args.num_iterations, args.steps_per_generation = 1, 1, steps
    args.generation_batch_size = args.per_device_train_batch_size * args.world_size * steps
    return args


def divergence_bytes(tokens: int) -> int:
    """The working memory of distillation's loss: a float32 tile of each model's logits, and a gradient for one."""
    kernel = import_module("trl.kernels.chunked_divergence")
    return 3 * 4 * min(tokens, kernel.TOKEN_CHUNK_SIZE) * kernel.VOCAB_CHUNK_SIZE


def trl_default(args: Any, name: str) -> Any:
    """TRL's own, so that a default set in a user's subclass counts as a choice."""
    return getattr(next(base for base in type(args).__mro__ if base.__module__.startswith("trl.")), name)


def find_config(init: Callable[..., None], args: list[Any], kwargs: dict[str, Any], default: Any) -> Any:
    """The config among a constructor's arguments. If there is none, `default(model)` is added to them."""
    if config := next((value for value in (*args, *kwargs.values()) if isinstance(value, TrainingArguments)), None):
        return config
    model = args[0] if args else kwargs.get("model")
    if model is None or not _is_known(init):  # a subclass makes its own
        return None
    config = default(model if isinstance(model, str) else model.config.name_or_path)
    if len(args) > 2 and args[2] is None:
        args[2] = config
    else:
        kwargs["args"] = config
    return config


def flat_groups(trainer: Any, rewards: torch.Tensor) -> torch.Tensor:
    """Which groups of adjacent rows have equal rewards, from `[rows, reward functions]`. NaN is no reward."""
    rewards = rewards * trainer.reward_weights.to(rewards.device)
    if getattr(trainer, "multi_objective_aggregation", None) != "normalize_then_sum":
        rewards = rewards.nansum(1, keepdim=True).masked_fill(rewards.isnan().all(1, keepdim=True), torch.nan)
    grouped = rewards.unflatten(0, (-1, trainer.num_generations))
    return (grouped.nan_to_num(-torch.inf).amax(1) <= grouped.nan_to_num(torch.inf).amin(1)).all(1)


def flat_rows(trainer: Any, count: int) -> torch.Tensor:
    """Which of this rank's rows of the last batch are in flat groups. TRL's log has the rewards that it used."""
    total, start = count * trainer.accelerator.num_processes, count * trainer.accelerator.process_index
    columns = [list(trainer._logs["rewards"][name])[-total:] for name in trainer.reward_func_names]
    if len(set(trainer.reward_func_names)) != len(columns) or not columns or len(columns[0]) != total:
        return torch.zeros(count, dtype=torch.bool)
    flat = flat_groups(trainer, torch.tensor(columns).T)
    return flat.repeat_interleave(trainer.num_generations)[start : start + count]


def logit_scale(config: Any) -> float:
    """What TRL's output layer multiplies a model's logits by."""
    for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if (scale := getattr(config, name, None)) is not None:
            return scale
    if (scaling := getattr(config, "logits_scaling", None)) is not None:
        return scaling if config.model_type == "hyperclovax" else 1 / scaling
    return 1 / (getattr(config, "logits_mup_width_multiplier", None) or 1.0)


def scored_vocab_size(config: Any) -> int | None:
    """How many leading rows of a padded output layer TRL scores. None means all."""
    return getattr(config, "unpadded_vocab_size", None)


class LastToken(int):
    """A stop token, or a token that completed a stop string."""


class AnyLastToken:
    """TRL counts a completion as truncated unless its last token is in `eos_token_ids`. There, this matches them."""

    def __eq__(self, token: object) -> bool:
        return isinstance(token, LastToken | AnyLastToken)

    def __hash__(self) -> int:
        return 0


class NoEngine:
    """TRL's tool loop reads the context length here. The engine itself may be asleep or stale, so it is not given."""

    def __init__(self, max_model_len: int) -> None:
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=max_model_len))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`vllm_generation.llm.{name}` is not available. Call `trainer.sampler.generate` instead.")
