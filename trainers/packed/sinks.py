"""Attention sinks, as in gpt-oss. A head's sink is the score of one more key, whose value is zero.

So a kernel need not know of them. Its output is scaled down afterwards, and its backward pass finds each key's weight
from a log-sum-exp that counts the sink. Outputs are `[tokens, heads, size]`, and log-sum-exps `[heads, tokens]`.
"""

import torch
from torch import Tensor


def with_sinks(output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the results of attention without sinks, and returns them as they are with."""
    scores = sinks.float()[:, None]
    kept = (log_sum_exp - scores).sigmoid().T.contiguous()
    return (output * kept[..., None]).to(output.dtype), torch.logaddexp(log_sum_exp, scores)


def sinks_gradient(grad: Tensor, output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """`output` and `log_sum_exp` are as `with_sinks` has returned them."""
    weights = (sinks.float()[:, None] - log_sum_exp).exp()
    return -(weights * (grad.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
