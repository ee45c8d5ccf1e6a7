"""Loading random weights as Transformers loads a checkpoint, one tensor at a time, with no file behind them."""

import zlib
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils import logging

from benchmarks.common.checkpoints import meta_model

_DEVIATION = 0.02  # as Transformers initialises these models
# With that, attention makes all tokens of a deep mixture alike, and they choose the same few experts.
_MIXTURE_EMBEDDING_DEVIATION = 8.0


class _Unread(torch.Tensor):
    """A tensor without storage that draws its values when it is read. Transformers reads one with `tensor[...]`."""

    seed: int
    deviation: float
    target: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        assert index is ..., "a weight is read whole"
        generator = torch.Generator(self.target).manual_seed(self.seed)  # its own, as several threads read
        values = torch.empty(self.shape, dtype=self.dtype, device=self.target)
        return values.normal_(0, self.deviation, generator=generator)


def load(folder: str, device: str, dtype: torch.dtype, drawn_on: str, **options: Any) -> Any:
    """Returns what `from_pretrained` would if the folder held weights. `options` are further arguments for it.

    Transformers itself places and quantises each matrix, so the model and the allocator end up as a user's do. The
    values are `drawn_on` a GPU even for a model on the host, which would take minutes for them.
    """
    config = AutoConfig.from_pretrained(folder)
    empty = meta_model(config, dtype=dtype)
    kind, weights = type(empty), _large_weights(empty, drawn_on)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list the norms and the like, which it initialises as missing
    try:
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, device_map=device, **options)
    finally:
        logging.set_verbosity(verbosity)
    model.name_or_path = model.config.name_or_path = folder
    return model


def _large_weights(empty: Any, device: str) -> dict[str, torch.Tensor]:
    weights, is_mixture = {}, hasattr(empty.config.get_text_config(), "num_experts_per_tok")
    for name, parameter in empty.named_parameters():  # which has a tied weight once, as a checkpoint does
        owner, _, role = name.rpartition(".")
        is_stack = owner.endswith(".experts") and parameter.ndim == 3
        if not is_stack and not isinstance(empty.get_submodule(owner), torch.nn.Linear | torch.nn.Embedding):
            continue
        if role == "bias":
            weights[name] = torch.zeros(parameter.shape, dtype=parameter.dtype)
        else:
            weights[name] = unread = parameter.detach().as_subclass(_Unread)
            unread.seed, unread.target = zlib.crc32(name.encode()), device
            is_large = is_mixture and parameter is empty.get_input_embeddings().weight
            unread.deviation = _MIXTURE_EMBEDDING_DEVIATION if is_large else _DEVIATION
    return weights
