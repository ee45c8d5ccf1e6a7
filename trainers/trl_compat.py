"""TRL's private names and layouts, and what differs between its trainers. Each has a contract test."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainingArguments
from trl.chat_template_utils import parse_response
from trl.data_utils import is_conversational

from trainers.replacing import replaced

MicroBatch = dict[str, Any]
SCORER = "_get_per_token_logps_and_entropies"
# Every other loss is a mean over the micro-batch's rows, but for BNPO's, which is over its tokens.
NORMALISED_BY_WHOLE_BATCH = ("dapo", "cispo", "vespo")
_KNOWN_MODULES = (
    "trainers.", "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "trl.trainer.distillation_trainer",
    "trl.extras.", "transformers.",
)  # fmt: skip
_TREE_KERNELS = "trl.kernels.tree_gated_delta_rule"  # a Gated DeltaNet over segments that go on from one another
TREE_CHUNK = 64  # tokens
_TREE_INDICES = (
    "tree_cu_seqlens_q", "tree_segment_parents", "tree_children", "tree_child_offsets", "tree_chunk_offsets",
    "tree_chunk_indices",
)  # fmt: skip
_TREE_WARPS = {
    "chunk_local_cumsum_scalar_kernel": 2,
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": 1,
    "recompute_w_u_fwd_kernel": 4,
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": 4,
    "chunk_fwd_kernel_o": 4,
    "chunk_bwd_kernel_dv_local": 4,
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": 4,
    "prepare_wy_repr_bwd_kernel": 2,  # Triton has compiled its like wrongly for 4 on Hopper
}
_remembering = cache(cache)  # TRL asks the driver for all of the GPU's properties before some launches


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
    tool_images: Any


class Loss(NamedTuple):
    """What a trainer's loss lets the update do with its rows."""

    kind: str | None
    has_kl: bool
    has_aux_loss: bool
    is_stock: bool  # no subclass has a hand in it
    is_separable: bool  # a weighted sum of one term for each row
    may_move_rows: bool  # between micro-batches
    may_resize: bool  # the micro-batches
    may_split: bool  # one of them into several backward passes
    leaves_weights: bool  # no code of a user's runs between the passes of a step
    limited_by: str | None


def describe_loss(trainer: Any) -> Loss:
    kind = getattr(trainer, "loss_type", None)
    has_own_step, has_own_inputs = is_overridden(trainer, "training_step"), is_overridden(trainer, "_prepare_inputs")
    is_stock = not is_overridden(trainer, "compute_loss", "_compute_loss", SCORER)
    joins_rows = {
        "a subclass computes the loss or its logprobs": not is_stock,
        "the entropy bonus is a mean over each": getattr(trainer, "_entropy_bonus_enabled", False),
        "`top_entropy_quantile` ranks the tokens of each": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "the router has an auxiliary loss": trainer.aux_loss_enabled,
    }
    fixes_rows = joins_rows | {
        "the BNPO loss is a mean over each. DAPO's is not": kind == "bnpo",
        "a subclass prepares them": has_own_inputs,
        "a subclass runs the training step": has_own_step,
    }
    fixes_sizes = joins_rows | {"LOMO steps in each backward pass": "lomo" in trainer.args.optim}
    separable, moves, resizes = (not any(limits.values()) for limits in (joins_rows, fixes_rows, fixes_sizes))
    limit = next((reason for reason, holds in (fixes_rows | fixes_sizes).items() if holds), None)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    splits = resizes and not (is_sharded or trainer.args.ddp_static_graph or has_own_step)
    substeps = {getattr(one.on_substep_end, "__func__", None) for one in trainer.callback_handler.callbacks}
    leaves_weights = is_stock and not (has_own_step or has_own_inputs)
    leaves_weights &= substeps <= {TrainerCallback.on_substep_end}
    has_kl, has_aux_loss = bool(trainer.beta), trainer.aux_loss_enabled
    return Loss(kind, has_kl, has_aux_loss, is_stock, separable, moves, resizes, splits, leaves_weights, limit)


def is_overridden(trainer: Any, *methods: str) -> bool:
    """By a user's subclass, on the instance, or by patching TRL's class."""
    return bool(vars(trainer).keys() & methods) or _is_overridden_in_class(trainer, *methods)


def keeps_rows(trainer: Any) -> bool:
    """Whether TRL's `_generate` returns the sampler's rows, in order. A stand-in on the instance comes only later."""
    has_own_turns = is_overridden(trainer, "_generate_single_turn", "_tool_call_loop")
    return not (trainer.rollout_func or has_own_turns or _is_overridden_in_class(trainer, "_generate"))


def _is_overridden_in_class(trainer: Any, *methods: str) -> bool:
    found = (vars(owner).get(method) for owner in type(trainer).__mro__ for method in methods)
    return not all(map(_is_known, filter(None, found)))


def _is_known(function: Any) -> bool:
    """A wrapper takes on the `__module__` of what it wraps, but keeps its own globals."""
    homes = getattr(function, "__module__", ""), getattr(function, "__globals__", {}).get("__name__", "")
    return all(home.startswith(_KNOWN_MODULES) for home in homes)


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


def for_one_row(trainer: Any, row: int, wrap_tool: Callable[..., Any], generate: Callable[..., Any]) -> Any:
    """The trainer as TRL's tool loop should see it, if the batch were this row alone."""
    alone = object.__new__(type(trainer))
    vars(alone).update(vars(trainer), _generate_single_turn=generate)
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


def starts_batch(trainer: Any) -> bool:
    """Whether the next `_prepare_inputs` in training makes a new batch."""
    period = trainer.args.steps_per_generation * trainer.num_iterations
    return trainer._buffered_inputs is None or trainer._step % period == 0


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
    scaling = getattr(config, "logits_scaling", None) or 1.0
    return scaling if config.model_type == "hyperclovax" else 1 / scaling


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


def tree_indices(starts: Tensor, parents: Tensor, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """What TRL's kernels need of a tree of two levels, from tensors on the host. A root's parent is -1.

    That is their indices, the size of each kind among them, and `[tokens, taps]`: each token, then those before it.
    """
    kernels, depths = import_module(_TREE_KERNELS), (parents >= 0).long()
    plan = kernels.tree_plan({
        "tree_cu_seqlens_q": starts, "tree_segment_parents": parents, "tree_segment_depths": depths,
        "tree_level_sizes": depths.bincount(minlength=2).tolist(),
        "tree_n_chunks": int((starts.diff() / TREE_CHUNK).ceil().sum()),
    })  # fmt: skip
    kinds = [*plan["tree_levels"], *(plan[name].flatten().long() for name in _TREE_INDICES)]
    # Triton would compile a kernel again for an address that is not a multiple of 16.
    parts = [part for kind in kinds for part in (kind, kind.new_zeros(len(kind) % 2))]
    sources = kernels.tree_path_sources(starts, parents, int(starts[-1]), taps).int()
    return torch.cat(parts), torch.tensor([len(part) for part in parts]), sources


def tree_convolve(mixed: Tensor, weight: Tensor, sources: Tensor, indices: Tensor, sizes: Tensor) -> Tensor:
    """A causal convolution of each channel of `[1, tokens, channels]`, and SiLU."""
    convolution, ctx = import_module(_TREE_KERNELS).TreeConv1d, SimpleNamespace(save_for_backward=lambda *_: None)
    return convolution.forward(ctx, mixed.mT, weight, None, sources, None, True, 1).mT


def tree_convolve_backward(
    grad: Tensor, mixed: Tensor, weight: Tensor, sources: Tensor, indices: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    with _tree_kernels(indices, sizes) as (kernels, _, chunks):
        ctx = SimpleNamespace(saved_tensors=(mixed, weight, None, sources, chunks["cu_seqlens"]), silu=True, dilation=1)
        d_mixed, d_weight, *_ = kernels.TreeConv1d.backward(ctx, grad.mT)
    return d_mixed.mT, d_weight


def tree_scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, indices: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gated delta rule, on normalised queries and keys. Tensors begin with `[1, tokens, heads]`.

    Returns the output, the decay since each chunk's start as a power of 2, and each chunk's solved system.
    """
    saved: list[Tensor] = []
    ctx = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
    with _tree_kernels(indices, sizes) as (kernels, tree, _):
        inputs = query, key, value, decay, beta, tree, key.size(-1) ** -0.5, False
        return kernels.TreeGatedDeltaRule.forward(ctx, *inputs), saved[-3], saved[-1]


def tree_states_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decayed: Tensor, solved: Tensor,
    indices: Tensor, sizes: Tensor, chunk_count: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """What each token writes, the state before each chunk, and the gradients of those writes and of the state after."""
    with _tree_kernels(indices, sizes) as (kernels, tree, chunks):
        scale = key.size(-1) ** -0.5
        readers, updates = kernels.recompute_w_u_fwd(key, value, beta, solved, decayed, **chunks)
        states, writes = kernels.forward_states(key, readers, updates, decayed, tree)
        within = kernels.chunk_bwd_dv_local(query, key, grad, decayed, scale, **chunks)
        d_states, d_writes = kernels.backward_states(query, key, readers, decayed, grad, within, tree, scale)
    return writes, states, d_writes, d_states


def tree_solve_backward(
    d_readers: Tensor, d_writes: Tensor, d_decayed: Tensor,
    key: Tensor, value: Tensor, beta: Tensor, decayed: Tensor, solved: Tensor, indices: Tensor, sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Back through each chunk's system: a part of the keys' gradient, and those of the values, the decay and beta."""
    with _tree_kernels(indices, sizes) as (kernels, _, chunks):
        inputs = key, value, beta, solved, d_readers, d_writes, decayed
        d_key, d_value, d_beta, more = kernels.prepare_wy_repr_bwd(*inputs, **chunks)
        d_decay = kernels.chunk_local_cumsum_scalar(d_decayed + more, reverse=True, **chunks)
    return d_key.to(key.dtype), d_value, d_decay, d_beta


@contextmanager
def _tree_kernels(indices: Tensor, sizes: Tensor) -> Iterator[tuple[Any, dict[str, Any], dict[str, Tensor]]]:
    """Their module, the indices of those that follow the tree, and the indices of those that take single chunks."""
    kernels, kinds = import_module(_TREE_KERNELS), indices.split(sizes.tolist())[::2]
    tree: dict[str, Any] = dict(zip(_TREE_INDICES, kinds[2:], strict=True))
    tree |= {"tree_levels": list(filter(len, kinds[:2])), "tree_chunk_indices": kinds[-1].view(-1, 2)}
    with ExitStack() as stack:
        stack.enter_context(replaced(vars(kernels), check_shared_mem=_remembering(kernels.check_shared_mem)))
        for name, warps in _TREE_WARPS.items():  # or each would compile all of its launch settings, and time them
            tuner = kernel if hasattr(kernel := getattr(kernels, name), "configs") else kernel.fn
            nearest = min(tuner.configs, key=lambda one: abs(one.num_warps - warps))
            stack.enter_context(replaced(vars(tuner), configs=[nearest]))
        yield kernels, tree, {"cu_seqlens": tree["tree_cu_seqlens_q"], "chunk_indices": tree["tree_chunk_indices"]}
