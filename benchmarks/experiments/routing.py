"""How often the resident decoder and the policy choose different experts: `python -m benchmarks.experiments.routing`.

The decoder's plain operations answer a few questions, and the model's own forward pass scores the answers. Give a dense
model too, to see how much of the logprob gap is the routers'. It needs no GPU.
"""

import argparse
import json
from array import array
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.experiments.fp8 import QUESTIONS
from rollout import Sampling
from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.cache import Cache, CacheSize
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.layers import Experts
from rollout.backends.resident.model import Model
from rollout.backends.resident.ops import plain
from rollout.backends.resident.weights import Layout, Weights, derived_bytes
from rollout.batching.groups import group_rows
from rollout.model.policy import Policy
from rollout.model.routes import chosen_experts, routers_of
from rollout.model.weights import WeightStream
from rollout.prompts import EncodedRow

_MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
_CACHE = CacheSize(64, len(QUESTIONS), 64, 0)


class RecordingOps:
    """The plain operations. `routes` has the experts that each layer chose, by a token's position and id."""

    def __init__(self) -> None:
        self.routes: dict[tuple[int, int], list[set[int]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(plain, name)

    def attend(self, queries: Tensor, cache: Tensor, batch: ForwardBatch, *options: Any) -> Tensor:
        self._tokens = list(zip(batch.positions.tolist(), batch.tokens.tolist(), strict=True))
        return plain.attend(queries, cache, batch, *options)

    def through_experts(self, inputs: Tensor, scores: Tensor, layer: Experts) -> Tensor:
        whole = scores.float().sum(0) + (0 if layer.router_bias is None else layer.router_bias)
        for token, chosen in zip(self._tokens, whole.topk(layer.active).indices.tolist(), strict=True):
            self.routes.setdefault(token, []).append(set(chosen))
        return plain.through_experts(inputs, scores, layer)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.experiments.routing", description=__doc__)
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args(argv)


def decoder_for(policy: Policy, tokenizer: Any, ops: Any) -> ResidentDecoder:
    stream, dtype, tokens = WeightStream(policy), policy.dtype, _CACHE.pages * _CACHE.page_size
    found = {weight.name: weight for weight in stream.find()}
    entries = Layout(stream, dtype, policy.device).entries(found, is_sharded=False, merges=False)
    weights = Weights(entries, found, torch.empty(derived_bytes(entries), dtype=torch.uint8))
    weights.refresh(stream, ops)
    cache = Cache(policy.spec, _CACHE, dtype, torch.empty(tokens * policy.spec.kv_bytes(dtype), dtype=torch.uint8))
    model = Model(ops, stream.meta_model, policy.config, weights.by_name, cache, _CACHE.longest_row, dtype)
    return ResidentDecoder(model, tokenizer, None, tokens, False)


@torch.no_grad()
def measure(name: str, dtype: str, tokens: int) -> dict[str, float]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts, ops = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], RecordingOps()
    groups, _ = group_rows([EncodedRow(array("i", prompt), tokens) for prompt in prompts], 0, False)
    sampling = Sampling(max_tokens=tokens, ignore_eos=True)
    samples = decoder_for(Policy(model), tokenizer, ops).decode(groups, sampling).samples

    chosen: list[Tensor] = []  # in the policy's last pass, for each layer
    for router in routers_of(Policy(model)):
        router.register_forward_hook(lambda *call: chosen.append(chosen_experts(call[2])))
    gaps, differs = [], []
    for row, prompt in enumerate(prompts):
        chosen.clear()
        ids = [*prompt, *samples[row].token_ids]
        logprobs = model(torch.tensor([ids[:-1]]), logits_to_keep=tokens).logits[0].float().log_softmax(-1)
        gaps.append((logprobs[range(tokens), ids[-tokens:]] - torch.tensor(samples[row].logprobs)).abs())
        for at in range(len(prompt), len(ids) - 1):
            if len(routes := ops.routes.get((at, ids[at]), [])) == len(chosen) > 0:  # unless two rows have it there
                differs.append([own != set(layer[at].tolist()) for own, layer in zip(routes, chosen, strict=True)])
    result = {"mean_gap": torch.cat(gaps).mean(), "largest_gap": torch.cat(gaps).max()}
    if differs:
        table = torch.tensor(differs).float()
        result |= {"choices_that_differ": table.mean(), "tokens_with_one": table.amax(1).mean()}
    return {key: float(f"{value:.3g}") for key, value in result.items()}


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    results = json.dumps({name: measure(name, args.dtype, args.tokens) for name in args.models}, indent=1)
    print(results)
    if args.output:
        args.output.write_text(results + "\n")


if __name__ == "__main__":
    main()
