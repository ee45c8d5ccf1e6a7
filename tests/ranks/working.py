"""Checks that need two real ranks over gloo. They share one launch, as starting vLLM is most of their cost."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlavaConfig, LlavaForConditionalGeneration
from transformers.integrations import HfDeepSpeedConfig

from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.memory.offload import repack_small
from rollout.model import shards
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream
from tests.helpers.models import gaps, random_prompt, randomise, tiny_model, tiny_tokenizer

A, B, FREE = random_prompt(140), random_prompt(7), Sampling(max_tokens=6, ignore_eos=True)
RANK = int(os.environ.get("RANK", "0"))


def open_sampler(model, **config):
    return RolloutSampler(model, tiny_tokenizer(), RolloutConfig(max_model_len=256, **config))


def from_all(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def check_split_groups(sampler, model):
    for rows in ([A] * 3, [A] * 3), ([A, B, A], []), ([B], [A, A, B, A]):
        completions = sampler.generate(rows[RANK], FREE)
        assert [completion.prompt_token_ids for completion in completions] == rows[RANK]
        assert not completions or gaps(model, completions).max() < 1e-3
        drawn = [tuple(ids) for rank in from_all([c.token_ids for c in completions]) for ids in rank]
        assert len(set(drawn)) == len(drawn) == sum(map(len, rows))


def data_parallel():
    model = tiny_model()
    with open_sampler(torch.nn.parallel.DistributedDataParallel(model)) as sampler:
        check_split_groups(sampler, model)


def gradients_are_still_averaged_after_a_repack():
    model = tiny_model()
    wrapped, expected = torch.nn.parallel.DistributedDataParallel(model), copy.deepcopy(model.state_dict())
    before = [parameter.data_ptr() for parameter in model.parameters()]
    repack_small(model.parameters(), model.device)
    assert before != [parameter.data_ptr() for parameter in model.parameters()]
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    ids = torch.tensor([random_prompt(9, RANK)])
    wrapped(ids, labels=ids).loss.backward()
    ours, theirs = from_all([parameter.grad.sum().item() for parameter in model.parameters()])
    assert ours == theirs


def tensor_parallel():
    model = tiny_model()
    with open_sampler(model, tensor_parallel_size=2) as sampler:
        layer = sampler._core.backend._engine.llm.apply_model(lambda engine: engine.model.embed_tokens.weight.shape)[0]
        assert layer[0] < 260
        check_split_groups(sampler, model)
        with pytest.raises(ValueError, match="Row 0: the prompt is empty"):
            sampler.generate([[]] if RANK else [A], FREE)
        randomise(model, 1)
        sampler.sync_weights()
        check_split_groups(sampler, model)


def tensor_parallel_straight_after_a_lora_update():
    model = with_lora()
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with open_sampler(wrapped, tensor_parallel_size=2) as sampler:
        for _ in range(2):
            ids = torch.tensor([A[RANK:]])
            wrapped(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            sampler.sync_weights()
            check_split_groups(sampler, model)


def with_lora(use_dora=False):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", use_dora=use_dora, init_lora_weights=False)
    model = get_peft_model(tiny_model(), config)
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 0.5 + torch.rand_like(parameter)
    return model


def sharded(model):
    """Returns a copy of it as it was."""
    plain, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for layer in [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, mesh=mesh)
    left_whole = {parameter for name, parameter in model.named_parameters() if name.endswith("model.norm.weight")}
    fully_shard(model, mesh=mesh, ignored_params=left_whole)
    assert {isinstance(parameter, DTensor) for parameter in model.parameters()} == {True, False}
    return plain


def fsdp2():
    plain = sharded(model := with_lora(use_dora=True))
    with open_sampler(model) as sampler:
        sampler.generate([] if RANK else [A], FREE)  # the empty rank still takes part in the first sync
        check_split_groups(sampler, plain)
    with pytest.raises(ValueError, match="sharded"):
        open_sampler(model, decoder="transformers")


def streamed(model, plain, stream=None):
    """Checks that a sharded model streams what a plain one does. Returns the number of buckets."""
    stream, expected = stream or WeightStream(Policy(model)), dict(WeightStream(Policy(plain)))
    with mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gather:
        found = {name: tensor.to(stream.rounds_to) for name, tensor in stream}
    stream.sent = sum(call.args[0].numel() for call in gather.call_args_list)
    torch.testing.assert_close(
        found, {name: one.to(stream.rounds_to) for name, one in expected.items()}, rtol=0, atol=0
    )
    return gather.call_count


def buckets_hold_uneven_shards_of_several_types():
    model = tiny_model(vocab_size=261, intermediate_size=191)
    model.model.layers[1].bfloat16()
    model.model.layers[0].register_parameter("alone", torch.nn.Parameter(torch.randn(1, 3)))  # rank 1 has none of it
    plain, stream = sharded(model), WeightStream(Policy(model))
    [whole] = shards.gathered([shards.shard_of(model.model.layers[0].alone)])
    assert whole.equal(plain.model.layers[0].alone)
    del model.model.layers[0].alone, plain.model.layers[0].alone
    assert streamed(model, plain, stream) == 1
    stream.rounds_to, unrounded = torch.bfloat16, stream.sent
    with mock.patch.object(shards, "BUCKET_BYTES", 60_000):  # less than the embeddings
        assert 5 < streamed(model, plain, stream) < 19
    assert stream.sent < 0.7 * unrounded


def a_kept_base_is_gathered_again_only_where_it_has_changed():
    plain = sharded(model := with_lora())
    stream = WeightStream(Policy(model))
    stream.keeps_frozen = True
    streamed(model, plain, stream)
    streamed(model, plain, stream)
    assert stream.sent == (adapters := 4 * model.num_parameters(only_trainable=True))
    whole, shard = (one.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight for one in (plain, model))
    whole.data[-1, -1] += 1
    shard.data.to_local()[-1, -1] += RANK  # in the other rank's shard nothing changes
    streamed(model, plain, stream)
    assert stream.sent == adapters + 4 * whole.numel()


def zero3():
    import deepspeed

    model = tiny_model()
    plain, zero = copy.deepcopy(model), {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    assert streamed(engine, plain) == 1
    assert all(parameter.numel() == 0 for parameter in model.parameters())


def zero3_leaves_the_plain_copy_of_a_vision_model_alone():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(vision_config=sizes, text_config=sizes | {"vocab_size": 64})
    model = LlavaForConditionalGeneration(config)
    zero = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
    assert zero.is_zero3()
    assert WeightStream(Policy(model)).numel == model.num_parameters()
