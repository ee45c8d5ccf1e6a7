"""A resident decoder over a Transformers model's weights, without an engine."""

from array import array

import torch

from rollout.groups import group_rows
from rollout.prompts import Request
from rollout.resident import plain
from rollout.resident.decoder import ResidentDecoder
from rollout.resident.model import Model
from tests.models import tiny_tokenizer

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def fused_weights(model):
    weights = dict(model.named_parameters())
    for fused, parts in FUSED.items():
        for name in [name for name in weights if f".{parts[0]}." in name]:
            weights[name.replace(parts[0], fused)] = torch.cat([weights.pop(name.replace(parts[0], p)) for p in parts])
    return weights


def resident_model(model, ops=plain, pages=400, page_size=4, logits_dtype=None):
    config = model.config
    # Filled with NaN, so that reading a slot that was never written shows.
    shape = (config.num_hidden_layers, pages, config.num_key_value_heads, page_size, 2 * config.head_dim)
    caches = torch.full(shape, torch.nan, dtype=model.dtype, device=model.device)
    length = min(config.max_position_embeddings, pages * page_size)
    return Model(ops, config, fused_weights(model), list(caches), length, logits_dtype or model.dtype)


def resident_decoder(model, max_rows=16, prefill_tokens=24, **options):
    return ResidentDecoder(resident_model(model, **options), tiny_tokenizer(), max_rows, prefill_tokens)


def decode(decoder, prompts, sampling, limits=None, seed=0):
    """The samples in row order, and the number of tokens prefilled."""
    limits = limits or [sampling.max_tokens] * len(prompts)
    groups, _ = group_rows(
        [Request(array("i", p), limit) for p, limit in zip(prompts, limits, strict=True)], seed, False
    )
    samples, prefilled = decoder.decode(groups, sampling)
    assert sorted(samples) == list(range(len(prompts)))
    return [samples[row] for row in range(len(prompts))], prefilled
