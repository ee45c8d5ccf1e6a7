"""How far FP8 moves a real model's logprobs and its LoRA gradient: `python -m benchmarks.experiments.fp8`.

The model answers a few questions, twice each. The loss raises one answer and lowers the other, as GRPO does. Each form
of the model runs in bf16, and is compared with float32. It needs no GPU.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from rollout.model import fp8

Rounding = Callable[[Tensor], Tensor]
QUESTIONS = (
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Think step by step.",
    "Write a Python function that returns the second largest number in a list.",
    "Why is the sky red at sunset?",
    "Tell a short story about a lighthouse keeper who loses a key.",
    "Solve 3x + 7 = 5x - 9, and check your answer.",
    "Give three tips for a first job interview.",
)


class Answers(NamedTuple):
    ids: Tensor  # [2, prompt and answer]
    is_scored: Tensor  # [2, answer]


class Scores(NamedTuple):
    logprobs: Tensor
    gradient: Tensor


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.experiments.fp8", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--tokens", type=int, default=64, help="in each answer")
    add("--forms", nargs="+", default=list(FORMS), choices=FORMS, metavar="FORM", help="; ".join(FORMS))
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args(argv)


def by_tensor(values: Tensor) -> Tensor:
    return by_row(values.reshape(1, -1)).view_as(values)


def by_row(values: Tensor) -> Tensor:
    return fp8.dequantize(*fp8.quantize(values.flatten(0, -2))).view_as(values).to(values.dtype)


def by_block(values: Tensor) -> Tensor:
    """Each 64 numbers of a row share a scale."""
    return by_row(values.reshape(-1, 64)).view_as(values)


def projections(model: Any) -> Iterator[Any]:
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and fp8.is_quantizable(f"{name}.weight", module.weight.shape):
            yield module


def in_nf4(model: Any) -> None:
    for layer in projections(model):
        layer.weight.data = dequantize_4bit(*quantize_4bit(layer.weight.data, quant_type="nf4"))


def in_fp8(model: Any) -> None:
    for layer in projections(model):
        fp8.quantize_layer(layer, layer.weight.device)


def with_other_scales(rounded: Rounding, model: Any) -> None:
    """Rounds the weights, the inputs and the outputs' gradients, and multiplies them in 16 bits."""

    def forward(layer: Any, inputs: Tensor) -> Tensor:
        outputs = F.linear(rounded(inputs.detach()) + (inputs - inputs.detach()), layer.weight, layer.bias)
        if outputs.requires_grad:
            outputs.register_hook(rounded)
        return outputs

    for layer in projections(model):
        layer.weight.data, layer.forward = rounded(layer.weight.data), partial(forward, layer)


class RoundedCache(DynamicCache):
    def __init__(self, rounded: Rounding) -> None:
        super().__init__()
        self._rounded = rounded

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(*(self._rounded(one).to(one.dtype) for one in (keys, values)), *args, **kwargs)


class Form(NamedTuple):
    change: Callable[[Any], None] | None = None
    cache: Rounding | None = None
    """Only the sampler has a cache, so such a form has no gradient."""


FORMS = {
    "bf16": Form(),
    "NF4": Form(in_nf4),
    "FP8": Form(in_fp8),
    "FP8, one scale for a tensor": Form(partial(with_other_scales, by_tensor)),
    "FP8, a scale for 64 numbers": Form(partial(with_other_scales, by_block)),
    "FP8 cache": Form(cache=fp8.saturated),
    "FP8 cache, a scale for each key and value": Form(cache=by_row),
    "FP8 and FP8 cache": Form(in_fp8, fp8.saturated),
}


def draw_answers(name: str, tokens: int) -> list[Answers]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    rows = model.generate(**prompts, **sampling, max_new_tokens=tokens, num_return_sequences=2)
    answers = []
    for pair, mask in zip(rows.split(2), prompts["attention_mask"], strict=True):
        is_end = (pair[:, len(mask) :] == tokenizer.eos_token_id).long()
        answers.append(Answers(pair[:, int((mask == 0).sum()) :], is_end.cumsum(1) - is_end == 0))
    return answers


def score(name: str, form: Form, dtype: torch.dtype, answers: list[Answers]) -> Scores:
    base: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if form.change:
        form.change(base)
    torch.manual_seed(0)
    model, found = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")), []
    for ids, is_scored in answers:
        cache, width = form.cache and RoundedCache(form.cache), is_scored.size(1)
        with torch.set_grad_enabled(not form.cache):
            logits = model(ids[:, :-1], past_key_values=cache, logits_to_keep=width).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, -width:, None])[..., 0]
        if not form.cache:
            (logprobs * is_scored * torch.tensor([[-1], [1]])).sum().backward()
        found.append(logprobs.detach()[is_scored])
    gradients = [one.grad.flatten() for one in model.parameters() if one.grad is not None]
    return Scores(torch.cat(found), torch.cat([torch.zeros(0), *gradients]).double())


def compare(scores: Scores, exact: Scores) -> dict[str, float]:
    gaps = (scores.logprobs - exact.logprobs).abs()
    result = {"mean_gap": gaps.mean(), "largest_gap": gaps.max()}
    if len(scores.gradient):
        result["cosine"] = F.cosine_similarity(scores.gradient, exact.gradient, 0)
    return {key: round(float(value), 4) for key, value in result.items()}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args, forms = parse_args(argv), {}
    answers = draw_answers(args.model, args.tokens)
    exact = score(args.model, Form(), torch.float32, answers)
    for name in args.forms:
        scores = score(args.model, FORMS[name], torch.bfloat16, answers)
        forms[name] = compare(scores, exact)
        print(name, forms[name], flush=True)
        if name == "FP8":  # a sampler and its policy differ like this: in how they round between the products
            name = "FP8 in bf16, against FP8 in float32"
            forms[name] = compare(scores, score(args.model, FORMS["FP8"], torch.float32, answers))
            print(name, forms[name], flush=True)
    results = {"model": args.model, "tokens": len(exact.logprobs), "forms": forms}
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    return results


if __name__ == "__main__":
    main()
