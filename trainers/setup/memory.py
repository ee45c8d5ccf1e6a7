"""Working out, before step one, the memory that a trainer will need on each device."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers.image_utils import is_valid_image

from rollout.memory.needs import TrainingNeeds, frozen_bytes
from rollout.memory.sizes import budget_bytes, bytes_of, held_bytes
from rollout.model.policy import Policy, is_a
from trainers.compat.configs import is_distillation, micro_steps_per_batch, with_groups
from trainers.compat.loss import divergence_bytes
from trainers.packed.budget import Budget, Lengths, PassMemory, PassSettings
from trainers.setup.staleness import Schedule, max_staleness

_SAMPLED_PROMPTS, _SAMPLED_IMAGE_ROWS = 256, 16
_STREAM_PROMPT, _STREAM_MARGIN = 2048, 4  # the least that is planned for, and the multiple of the first prompt
_PAGE_TOKENS = 128  # that a row can waste on part-filled pages


def measure_lengths(args: Any, data: Any, processor: Any, context: int) -> Lengths:
    """From prompts spread over `data`, which is a table or a list of rows."""
    if isinstance(data, Dataset):
        data = data.select(range(0, len(data), max(1, len(data) // _SAMPLED_PROMPTS)))
    tokenizer, lengths, has_images = getattr(processor, "tokenizer", processor), [1], False
    pixels: list[tuple[int, int]] = []
    for row in itertools.islice(data, _SAMPLED_PROMPTS):
        prompt = row.get("prompt") or ""
        text = prompt if isinstance(prompt, str) else "".join(f"<{m['role']}>{m.get('content')}\n" for m in prompt)
        images = [image for image in [*(row.get("images") or []), row.get("image")] if image is not None]
        has_images |= bool(images) or (not isinstance(prompt, str) and any(map(_holds_image, prompt)))
        if images and len(pixels) < _SAMPLED_IMAGE_ROWS:
            pixels.append(_pixel_sizes(processor, images))
        length = len(tokenizer(text, verbose=False)["input_ids"])
        lengths.append(min(length + 1024 * len(images), context))
    completion = min(args.max_completion_length or context, context)
    mean_pixels = (int(fmean(sizes)) for sizes in zip(*pixels, strict=True))
    return Lengths(int(fmean(lengths)), max(lengths), completion, has_images, *mean_pixels)


def stream_lengths(args: Any, first_row: dict[str, Any], processor: Any, context: int) -> Lengths:
    """Reading a stream may use it up, so this goes by its first row, and leaves room for far longer prompts."""
    first = measure_lengths(args, [first_row], processor, context)
    longest = args.vllm_max_model_length or max(_STREAM_PROMPT, _STREAM_MARGIN * first.longest_prompt)
    longest = min(longest, max(context - first.completion, context // 2))  # a longer one leaves a shorter completion
    may_have_images = hasattr(processor, "image_processor") and bool(first_row.keys() & {"image", "images"})
    return first._replace(
        mean_prompt=min(first.longest_prompt, longest),
        longest_prompt=longest,
        has_images=first.has_images or may_have_images,
    )


def _pixel_sizes(processor: Any, images: list[Any]) -> tuple[int, int]:
    """Returns the bytes and the number of values of the images that are loaded. A path or a URL is not opened."""
    images = [image for image in images if is_valid_image(image)]
    if not images or not hasattr(processor, "image_processor"):
        return 0, 0
    prepared = processor.image_processor([images], return_tensors="pt")
    tensors = {name: one for name, one in prepared.items() if torch.is_tensor(one)}
    return bytes_of(tensors.values()), tensors["pixel_values"].numel() if "pixel_values" in tensors else 0


def _holds_image(message: Any) -> bool:
    parts = message.get("content") if isinstance(message, dict) else None
    return isinstance(parts, list) and any(part.get("type") != "text" for part in parts)


def pass_settings(args: Any, state: Any) -> PassSettings:
    """`state` is the accelerator's."""
    args, fsdp = with_groups(args), getattr(state, "fsdp_plugin", None)
    return PassSettings(
        device=args.device,
        is_mixed=bool(args.bf16 or args.fp16),
        group_size=args.num_generations,
        batch_rows=args.per_device_train_batch_size * args.steps_per_generation,
        micro_batch_rows=args.per_device_train_batch_size,
        eval_rows=args.per_device_eval_batch_size,
        pad_multiple=args.pad_to_multiple_of if isinstance(args.pad_to_multiple_of, int) else 1,
        may_recompute=bool(args.gradient_checkpointing or getattr(fsdp, "activation_checkpointing", False)),
        is_sharded=bool(fsdp or getattr(state, "deepspeed_plugin", None)),
    )


def needs_of(trainer: Any, budget: Budget, long_factors: bool | None) -> TrainingNeeds:
    args, state = trainer.args, trainer.accelerator.state
    teachers = list(trainer.teacher_models.values()) if is_distillation(args) else []
    others = teachers if is_distillation(args) else [trainer.ref_model, *trainer.reward_funcs]
    models = [one for one in (trainer.model, *others) if isinstance(one, torch.nn.Module)]
    optimizer = partial(getattr, weakref.proxy(trainer), "optimizer")  # the plan must not keep the trainer alive
    needs = training_needs(with_groups(args), state, models, optimizer, budget, trainer.eval_dataset is not None)
    if is_distillation(args):
        needs = with_teachers(needs, args, teachers, budget)
    if max_staleness(args):  # carried groups add rows, but no cache: that is planned for rows at the length limit
        rows = Schedule.of(args).open_groups * args.num_generations
        needs = replace(needs, rows=max(needs.rows or 0, rows), keeps_cache=True)
    return replace(needs, long_factors=long_factors)


def training_needs(
    args: Any, state: Any, models: list[Any], optimizer: Callable[[], Any], budget: Budget, evaluates: bool
) -> TrainingNeeds:
    """`state` is the accelerator's. `models` are the policy, then any reference, reward models and teachers."""
    policy = Policy(models[0])
    deepspeed, fsdp = getattr(state, "deepspeed_plugin", None), getattr(state, "fsdp_plugin", None)
    zero = deepspeed.zero_stage if deepspeed else 0
    # Over how many ranks optimizer state, gradients and weights are split.
    state_ranks, gradient_ranks, weight_ranks = (args.world_size if fsdp or zero >= stage else 1 for stage in (1, 2, 3))
    parameters = list(policy.module.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    count, own_bytes = sum(map(_numel, trained)), sum(_numel(p) * p.element_size() for p in trained)
    mixed = args.bf16 or args.fp16
    master_bytes = 4 * count if mixed and (fsdp or zero) else own_bytes
    weights = sum(_numel(p) * p.element_size() for p in parameters) + (master_bytes - own_bytes) * bool(fsdp)
    # The trainer may not have placed or sharded the model yet.
    placed = (getattr(parameter, "ds_tensor", parameter) for parameter in parameters)
    state_is_away, weights_are_away = _offloaded(deepspeed, fsdp)
    lasting = 0 if weights_are_away else weights // weight_ranks
    lasting -= bytes_of(tensor for tensor in placed if tensor.device == args.device)
    lasting -= bytes_of(tensor for tensor in _optimizer_state(optimizer()) if tensor.device == args.device)
    if args.world_size > 1 and state_ranks == 1:
        lasting += own_bytes  # DDP's buckets
    gradients = 0 if state_is_away and zero != 1 else master_bytes // gradient_ranks
    if micro_steps_per_batch(args) % args.gradient_accumulation_steps:
        lasting, gradients = lasting + gradients, 0  # some rollouts come in the middle of an accumulation

    mean_prompt, prompt, completion, has_images, pixel_bytes, _ = budget.lengths
    own_rows = max(args.per_device_train_batch_size * args.steps_per_generation, args.per_device_eval_batch_size)
    rows = own_rows * args.vllm_tensor_parallel_size
    movable = state_ranks == 1 and not zero and not fsdp
    state_bytes = _state_bytes(str(getattr(args.optim, "value", args.optim)), count, master_bytes)
    return TrainingNeeds(
        optimizer=0 if state_is_away else (state_bytes + master_bytes * bool(zero and mixed)) // state_ranks,
        lasting=lasting,
        images=max(-(-own_rows // args.num_generations), args.per_device_train_batch_size) * pixel_bytes,
        has_images=has_images,
        gradients=gradients,
        activations=budget.least_by_recomputing,
        least_activations=budget.least,
        preferred_activations=budget.preferred_bytes,
        scoring=budget.scoring * evaluates,
        rows=rows,
        kv_tokens=(rows // args.num_generations + 1) * mean_prompt + rows * (completion + _PAGE_TOKENS),
        row_tokens=prompt + completion if args.max_completion_length else 0,
        optimizer_state=(lambda: _optimizer_state(optimizer())) if movable and "paged" not in args.optim else None,
        frozen_weights=(lambda: _frozen_weights(*models)) if movable else None,
        has_no_autocast=not (mixed or fsdp or deepspeed or state.mixed_precision != "no" or policy.autocast_dtype),
        is_sharded=bool(fsdp) or zero == 3,
        sharded_frozen=frozen_bytes(policy.module) if weight_ranks > 1 and not weights_are_away else 0,
    )


def with_teachers(needs: TrainingNeeds, args: Any, teachers: list[Any], budget: Budget) -> TrainingNeeds:
    """Adds the loss and a teacher's pass, which run while the student's activations are held. Teachers take turns."""
    lengths = budget.lengths
    row = lengths.longest_prompt + lengths.completion

    def one_pass(teacher: Policy, rows: int) -> int:
        # Autocast keeps its copy of each weight that requires a gradient, even in a pass that computes none.
        cast = [one for one in teacher.module.parameters() if one.requires_grad and one.element_size() > 2]
        token = PassMemory(budget.settings, teacher, False, row, lengths).scoring
        return rows * row * token + 2 * sum(map(_numel, cast)) * bool(args.bf16 or args.fp16)

    def added(rows: int) -> int:
        passes = (one_pass(Policy(teacher), rows) for teacher in teachers)
        return max(passes, default=0) + divergence_bytes(rows * lengths.completion)

    training = added(args.per_device_train_batch_size)
    return replace(
        needs,
        activations=needs.activations + training,
        least_activations=needs.least_activations + training,
        preferred_activations=needs.preferred_activations + training,
        scoring=needs.scoring and needs.scoring + added(args.per_device_eval_batch_size),
    )


def activations_without_engine(needs: TrainingNeeds, setting: str, device: torch.device) -> int:
    """What a memory plan would give them."""
    held = held_bytes(device)
    room = budget_bytes(setting, device, held) - held - needs.lasting - needs.images - needs.optimizer - needs.gradients
    needs = needs.within(room)
    return needs.with_spare(room - needs.activations).activations


def _offloaded(deepspeed: Any, fsdp: Any) -> tuple[bool, bool]:
    """Whether either plugin keeps the optimizer's state off the device, and whether the weights."""
    if deepspeed:
        places = (deepspeed.get_value(f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param"))
        optimizer, weights = (place in ("cpu", "nvme") for place in places)
        return optimizer, weights and deepspeed.zero_stage == 3
    offloads = bool(fsdp) and is_a(fsdp.cpu_offload, "CPUOffloadPolicy")
    return offloads, offloads


def _numel(parameter: torch.Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def _state_bytes(optimizer: str, count: int, master_bytes: int) -> int:
    if any(name in optimizer for name in ("sgd", "adafactor", "lomo", "galore", "apollo")):
        return 0
    moments = (
        1 if any(name in optimizer for name in ("lion", "rmsprop", "adagrad")) else 3 if "ademamix" in optimizer else 2
    )
    if "8bit" in optimizer or "4bit" in optimizer:
        return moments * count
    return moments * (4 * count if "bnb" in optimizer or "32bit" in optimizer else master_bytes)


def _optimizer_state(optimizer: Any) -> Iterator[torch.Tensor]:
    for state in getattr(optimizer, "state", {}).values():
        yield from (value for value in state.values() if isinstance(value, torch.Tensor) and value.ndim)


def _frozen_weights(policy: Any, *others: Any) -> Iterator[torch.Tensor]:
    yield from (parameter for parameter in policy.parameters() if not parameter.requires_grad)
    yield from (parameter for model in others for parameter in model.parameters())
