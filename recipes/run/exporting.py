"""An adapter and its base -> a plain model's folder. It holds one merged tensor at a time beside the base."""

import json
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from trl import ModelConfig, get_quantization_config
from trl.trainer.utils import create_model_from_path

from recipes.data import split
from recipes.problems import Findings
from recipes.run.base_model import find_base, with_adapter
from recipes.run.folders import settings_of
from recipes.run.models import is_adapter, read_config, read_processor
from rollout.errors import RolloutError
from rollout.model.fp8_base import round_base
from rollout.model.merging import round_stochastically
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream, trains_ties_apart, why_not_streamed
from trainers.setup.fp8 import recorded_quantization

_MOST_OFF = 0.05  # how far the share of the effect that is kept may be from the whole
_SHARD_BYTES = 4 << 30


class Kept(NamedTuple):
    """The share of the adapter's change to the weights that is left in a type."""

    as_saved: float
    if_nearest: float


def export(run: str, folder: Path, dtype: str, load_in_4bit: bool, trust_remote_code: bool) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty. Name a new folder.")
    if not is_adapter(run):
        with (problems := Findings()).catching(f"The run {run!r}"):
            read_config(run, {"trust_remote_code": trust_remote_code})  # which says if there is no such thing
        problems.raise_any()
        raise ValueError(f"{run} is a plain model already, with no adapter to merge.")
    options = _base_options(settings_of(Path(run)), load_in_4bit)
    base, revision = find_base(run)
    source = {"revision": revision or "main", "trust_remote_code": trust_remote_code}
    with (problems := Findings()).catching(f"The base {base!r} of {run}", Exception):
        config = read_config(base, source)
    problems.raise_any()
    processor = read_processor(base, run, config, source)
    print(f"Merging {run} into {base}{', in the 4 bits that it was trained on' * ('quantization_config' in options)}.")
    model = with_adapter(create_model_from_path(base, **options, **source), run)
    _untie_if_trained_apart(model)
    if problem := why_not_streamed(Policy(model)):
        cause = problem.partition(". ")[0]  # its cure is for a sampler
        raise ValueError(f"{run} cannot be exported. {cause}. Try PEFT's `merge_and_unload`, in float32.")
    if recorded_quantization(run):
        print("The base is rounded to FP8, as it was in training.")
        round_base(Policy(model))
    try:
        stream = WeightStream(Policy(model))
        saved = _choose_type(model, stream, dtype, config.dtype or torch.float32)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as staging:
            (draft := Path(staging, "model")).mkdir()
            _save(stream, saved, draft)
            for part in (model.generation_config, processor):
                part.save_pretrained(draft)
            if Path(run, split.FILE).is_file():  # so that an evaluation takes the prompts that the run held out
                shutil.copyfile(Path(run, split.FILE), draft / split.FILE)
            draft.replace(folder.resolve())
    except RolloutError as error:
        raise ValueError(f"{run} cannot be merged. {error}") from error
    print(f"The model is saved in {folder}, in {_name(saved)}.")


def _base_options(settings: dict[str, Any], load_in_4bit: bool) -> dict[str, Any]:
    """Returns how the run loaded its base. The file may be a stranger's, so it cannot ask to run remote code."""
    known = {own.name: settings[own.name] for own in fields(ModelConfig) if own.name in settings}
    model = ModelConfig(**known | ({"load_in_4bit": True, "dtype": "auto"} if load_in_4bit and not known else {}))
    options = {"dtype": (settings.get("model_init_kwargs") or {}).get("dtype", model.dtype)}
    if quantization := get_quantization_config(model):
        return options | {"quantization_config": quantization}
    # Float32 holds the checkpoint's own type exactly, in up to twice the memory.
    return options | {"dtype": "auto" if options["dtype"] == "float32" else options["dtype"], "device_map": "cpu"}


def _untie_if_trained_apart(model: Any) -> None:
    """The plain model then has an output layer of its own."""
    if trains_ties_apart(Policy(model)):
        head = model.get_output_embeddings()
        head = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)


def _choose_type(model: Any, stream: WeightStream, asked: str, own: torch.dtype) -> torch.dtype:
    dtype = own if asked == "auto" else getattr(torch, asked)
    kept = _measure(model, stream, dtype)
    plain = f" A plain merge would keep {kept.if_nearest:.0%}." * (kept.if_nearest < 1 - _MOST_OFF)
    print(f"In {_name(dtype)} the weights keep {kept.as_saved:.0%} of the adapter's effect.{plain}")
    if asked != "auto" or abs(kept.as_saved - 1) <= _MOST_OFF or dtype == torch.float32:
        return dtype
    print("So it is saved in float32. Load it in that type, as a cast to 16 bits rounds as a plain merge does.")
    return torch.float32


@torch.no_grad()
def _measure(model: Any, stream: WeightStream, dtype: torch.dtype) -> Kept:
    with model.disable_adapter():
        before = {weight.name: weight for weight in stream.find()}
    size, along = 0.0, torch.zeros(2, dtype=torch.float64)
    for weight in stream.find():
        if not weight.adapters and weight.tensor is before[weight.name].tensor:
            continue
        base, exact, rounded = (
            _whole(stream, one, kind).float()
            for one, kind in ((before[weight.name], torch.float32), (weight, torch.float32), (weight, dtype))
        )
        change = exact - base
        size += float(change.square().sum())
        moves = (one.float() - base.to(dtype) for one in (rounded, exact.to(dtype)))
        along += torch.stack([(change * move).sum() for move in moves]).cpu()
    if not size < float("inf"):
        raise ValueError("The adapter has weights that are not finite. Export an earlier checkpoint.")
    return Kept(*(along / size).tolist()) if size else Kept(1.0, 1.0)


def _whole(stream: WeightStream, weight: Any, dtype: torch.dtype) -> torch.Tensor:
    stream.merges_into = dtype
    return _rounded(*next(stream.whole([weight])), dtype)


def _rounded(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A weight that was trained whole is rounded as a merged one is. A vector that the type cannot hold stays exact."""
    if not tensor.is_floating_point():
        return tensor
    if (cast := tensor.to(dtype)).to(tensor.dtype).equal(tensor):
        return cast
    if tensor.ndim < 2:
        return tensor
    exact = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return round_stochastically(exact, dtype, zlib.crc32(name.encode()))


def _save(stream: WeightStream, dtype: torch.dtype, folder: Path) -> None:
    stream.merges_into = dtype
    files, size = dict[str, str](), 0
    tensors = ((name, _rounded(name, tensor, dtype).cpu().contiguous()) for name, tensor in stream.as_checkpoint())
    for number, shard in enumerate(_shards(tensors), 1):
        save_file(shard, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (listing := folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    for file in set(files.values()):  # safetensors would let only this user read them
        shutil.copymode(listing, folder / file)
    for config in (stream.config, *(getattr(stream.config, name) for name in stream.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
    stream.config.save_pretrained(folder)


def _shards(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    shard, size = dict[str, torch.Tensor](), 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor.clone(), size + tensor.nbytes  # safetensors refuses views of one tensor
    yield shard


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
