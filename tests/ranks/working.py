"""Checks that need two real ranks over gloo. They share one launch, as starting vLLM is most of their cost."""

import copy
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlavaConfig, LlavaForConditionalGeneration
from transformers.integrations import HfDeepSpeedConfig

from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.memory.offload import repack_small
from rollout.policy import Policy
from rollout.weights import WeightStream
from tests.models import gaps, random_prompt, randomise, tiny_model, tiny_tokenizer
from tests.tools import ToolUser
from tests.training import GAP, build_trainer, logged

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
        layer = sampler._backend._engine.llm.apply_model(lambda engine: engine.model.embed_tokens.weight.shape)[0]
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


def fsdp2():
    for model in (tiny_model(), with_lora(use_dora=True)):
        plain, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
        for layer in [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]:
            fully_shard(layer, mesh=mesh)
        left_whole = {parameter for name, parameter in model.named_parameters() if name.endswith("model.norm.weight")}
        fully_shard(model, mesh=mesh, ignored_params=left_whole)
        assert {isinstance(parameter, DTensor) for parameter in model.parameters()} == {True, False}
        with open_sampler(model) as sampler:
            sampler.generate([] if RANK else [A], FREE)  # the empty rank still takes part in the first sync
            check_split_groups(sampler, plain)
        with pytest.raises(ValueError, match="sharded"):
            open_sampler(model, decoder="transformers")


def zero(stage, model):
    import deepspeed

    plain = copy.deepcopy(model)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert engine.zero_optimization_stage() == stage
    with open_sampler(engine) as sampler:
        check_split_groups(sampler, plain)
    assert all((parameter.numel() == 0) == (stage == 3) for parameter in model.parameters())


def zero2():
    zero(2, tiny_model())


def zero3():
    zero(3, tiny_model())


def zero3_with_lora():
    zero(3, with_lora())


def trainer_with_split_groups():
    for tensor_parallel_size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"per_device_train_batch_size": 6, "vllm_tensor_parallel_size": tensor_parallel_size}
            trainer = build_trainer(folder, top_p=0.9, use_vllm=True, **settings)
            trainer.train()
            trainer.sampler.close()
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert max(logged(trainer, GAP)) < 1e-3


def ranks_take_different_numbers_of_tool_turns():
    user = ToolUser(turns=3 if RANK else 0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = user.trainer(folder)
        trainer.train()
        trainer.sampler.close()
    assert from_all(user.calls > 0) == [False, True]
    assert user.syncs == 3
    assert max(logged(trainer, GAP)) < 1e-3


def trainer_under_fsdp2():
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(folder, top_p=0.9, use_vllm=True, max_steps=2, optim="adamw_torch")
        state = trainer.accelerator.state  # Accelerate ignores FSDP on a CPU, unless its state says otherwise
        before, state.distributed_type, trainer.is_fsdp_enabled = state.distributed_type, DistributedType.FSDP, True
        state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        trainer.train()
        state.distributed_type = before
    assert trainer.sampler._policy.is_sharded
    assert max(logged(trainer, GAP)) < 1e-3
    with trainer.sampler as sampler:
        with pytest.raises(RolloutError, match="on every rank"):
            sampler.generate([B], FREE)
        sampler.sync_weights()
        assert len(sampler.generate([B], FREE)) == 1


def zero3_leaves_the_plain_copy_of_a_vision_model_alone():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(vision_config=sizes, text_config=sizes | {"vocab_size": 64})
    model = LlavaForConditionalGeneration(config)
    zero = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
    assert zero.is_zero3()
    assert WeightStream(Policy(model)).numel == model.num_parameters()


CHECKS = [
    data_parallel, tensor_parallel, tensor_parallel_straight_after_a_lora_update, fsdp2,
    gradients_are_still_averaged_after_a_repack, trainer_with_split_groups, ranks_take_different_numbers_of_tool_turns,
    zero2, zero3, zero3_with_lora, zero3_leaves_the_plain_copy_of_a_vision_model_alone, trainer_under_fsdp2,
]  # fmt: skip

if __name__ == "__main__":
    PartialState(cpu=True)
    assert dist.get_world_size() == 2
    for check in [check for check in CHECKS if check.__name__ in sys.argv[1:] or not sys.argv[1:]]:
        check()
        dist.barrier()
        if RANK == 0:
            print(f"passed: {check.__name__}.", flush=True)
