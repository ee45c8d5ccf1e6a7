"""Sharing a real GPU: sleep, offload, a full card, and giving it all back."""

import atexit
import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig

from rollout import RolloutConfig, RolloutSampler
from rollout.memory.block import Block
from rollout.memory.offload import HostOffload, repack_small
from rollout.memory.sizes import GIB, free_bytes, held_bytes
from tests.helpers.failed_start import fail_a_start
from tests.helpers.gpu import BF16_GAP, RAGGED, free, gpu_model, mean_gap, sampling_from
from tests.helpers.launching import run_python
from tests.helpers.models import randomise, tiny_tokenizer
from tests.helpers.resident import decoder_of
from tests.helpers.training import build_trainer, logged

pytestmark = pytest.mark.gpu
EAGER = {"enforce_eager": True}  # an engine then starts in seconds


def sleeping_engine(model):
    return sampling_from(model, "engine", enable_sleep_mode=True, **EAGER)


def allocated():
    torch._C._cuda_clearCublasWorkspaces()  # torch keeps 32 MiB for each stream that ever ran a product
    return torch.cuda.memory_allocated()


def fill_card(leaving):
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - leaving, dtype=torch.uint8, device="cuda")


def test_a_block_gives_its_memory_back_and_a_graph_finds_it_again():
    def on_the_card():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    total, graph = torch.ones(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    block = Block(GIB, total.device, can_sleep=True)
    last = block.bytes[-4:].view(torch.float32)
    with torch.cuda.graph(graph):
        total += last
    awake = on_the_card()
    block.sleep()
    assert on_the_card() - awake >= GIB
    ballast = fill_card(leaving=GIB // 2)
    with pytest.raises(torch.OutOfMemoryError, match="`memory_budget`"):
        block.wake()
    del ballast
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(block.wake).result()
    last.fill_(5)
    graph.replay()
    assert total.item() == 7
    awake = on_the_card()
    del block, last
    assert on_the_card() - awake >= GIB


def test_waking_empties_torchs_cache_only_where_the_budget_needs_it():
    device = torch.device("cuda", 0)
    block = Block(GIB, device, can_sleep=True)
    for room, keeps in [(4 * GIB, True), (2 * GIB, False)]:
        block.sleep()
        torch.cuda.empty_cache()
        torch.empty(GIB, dtype=torch.uint8, device=device)
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        block.wake(held_bytes(device) + cached - GIB + room)
        assert (torch.cuda.memory_reserved() - torch.cuda.memory_allocated() == cached) == keeps


def test_graphs_survive_sleep_and_close_frees_the_memory():
    model = gpu_model("llama", head_dim=64)
    before = allocated()
    with sampling_from(model, enable_sleep_mode=True) as sampler:
        graphs = []
        for seed in range(3):
            randomise(model, seed)
            sampler.sync_weights()
            for _ in range(2):  # the second call finds it asleep, with no sync in between
                assert mean_gap(model, sampler.generate(RAGGED, free(), n=3)) < BF16_GAP
            graphs.append(dict(decoder_of(sampler)._stepper._graphs._graphs))
        assert graphs[0] == graphs[2] != {}
    assert allocated() - before < 1 << 24


@pytest.mark.parametrize(
    ("decoder", "lora", "dtype"),
    [
        ("resident", False, torch.bfloat16),
        ("resident", True, torch.bfloat16),
        ("resident", True, torch.float32),
        ("engine", True, torch.bfloat16),
    ],
)
def test_training_goes_on_while_its_state_waits_on_the_host(tmp_path, monkeypatch, decoder, lora, dtype):
    from rollout.memory import plan

    monkeypatch.setattr(plan, "PLACEMENTS", plan.PLACEMENTS[-1:] * 4)  # a tiny model would never need it
    options = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
    settings = {"use_cpu": False, "bf16": True, "eval_strategy": "steps", "eval_steps": 2, "top_p": 0.9}
    settings |= {"vllm_enable_sleep_mode": True, "decoder": decoder, "engine_kwargs": EAGER}
    trainer = build_trainer(tmp_path, gpu_model("llama", head_dim=64).to(dtype), trainer_options=options, **settings)
    backend, during = trainer.sampler._core.backend, []
    real = backend.decoder_for

    def devices():
        state = [moments["exp_avg"] for moments in trainer.optimizer.state.values()]
        return {tensor.device.type for tensor in state}, {p.device.type for p in trainer.model.parameters()}

    monkeypatch.setattr(backend, "decoder_for", lambda *call: during.append(devices()) or real(*call))
    trainer.train()
    trainer.sampler.close()
    is_base_copied = lora and (decoder == "engine" or dtype == torch.float32)
    assert during[-1] == ({"cpu"}, {"cpu", "cuda"} if is_base_copied else {"cuda"})
    assert devices() == ({"cuda"}, {"cuda"})
    assert trainer.sampler.stats.decoder == decoder
    assert max(logged(trainer, "rollout/logprob_gap")) < BF16_GAP


def test_parked_weights_leave_their_blocks_though_adapters_sat_in_them():
    torch.cuda.empty_cache()
    base = [torch.randn(3584, 3584, dtype=torch.bfloat16, device="cuda") for _ in range(48)]
    adapters = [torch.randn(16, 18944, device="cuda") for _ in base]
    expected, before, offload = [t.cpu() for t in base + adapters], torch.cuda.memory_reserved(), HostOffload()
    offload.park(base)
    repack_small(base + adapters, adapters[0].device)
    assert before - torch.cuda.memory_reserved() > 0.9 * sum(tensor.nbytes for tensor in base)
    offload.restore()
    assert all(t.is_cuda and t.cpu().equal(was) for t, was in zip(base + adapters, expected, strict=True))


def test_an_engine_starts_after_one_that_failed_to():
    model = gpu_model()
    error, _ = fail_a_start(model, enable_sleep_mode=True, kv_cache_memory_bytes=1 << 28)
    with sleeping_engine(model) as sampler:
        assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP
    assert "ZeroDivisionError" in str(error)


def test_an_engine_starts_while_a_tensor_of_the_last_one_lives():
    model = gpu_model()
    with sleeping_engine(model) as sampler:
        kept = sampler._core.backend._engine.llm.apply_model(lambda engine: next(engine.parameters()).data)
    with sleeping_engine(model) as sampler:
        for _ in range(2):
            assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP
            kept.clear()  # its memory is freed beside the new engine's
            torch.cuda.empty_cache()


@pytest.mark.parametrize("decoder", ["resident", "engine"])
def test_cycles_of_sync_and_sleep_leave_the_card_as_it_was(decoder):
    with sampling_from(gpu_model(), decoder, enable_sleep_mode=True, **EAGER) as sampler:
        left = []
        for _ in range(40):
            sampler.sync_weights()
            sampler.generate(RAGGED, free(4))
            left.append(torch.cuda.mem_get_info()[0])
    assert abs(left[5] - left[-1]) < 1 << 22


def test_a_fraction_of_a_half_full_card_and_a_sampler_dropped_without_room_to_wake():
    model, total = gpu_model(), torch.cuda.mem_get_info()[1]
    ballast = [fill_card(leaving=total // 2)]
    options = {"gpu_memory_utilization": 0.3, "enable_sleep_mode": True}
    sampler = RolloutSampler(
        model, tiny_tokenizer(), RolloutConfig(decoder="engine", max_model_len=2048, engine_kwargs=options | EAGER)
    )
    assert sampler._core.backend.plan.kv_bytes > 0.3 * total - 2 * GIB
    assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP
    ballast.append(fill_card(leaving=GIB))
    del sampler
    gc.collect()
    ballast.clear()
    with sleeping_engine(model) as sampler:
        assert sampler._core.backend.plan.demand.held < 0.2 * total  # the first engine's cache is not counted
        assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP


def test_an_engine_starts_after_one_that_could_not_wake_to_close():
    output = run_python("-c", "from tests.gpu.test_memory_gpu import close_without_room; close_without_room()")
    assert "The second engine agrees." in output


def close_without_room():
    """In a process of its own, because torch counts the first engine's addresses as reserved from then on."""
    model = gpu_model()
    config = RolloutConfig(
        decoder="engine",
        max_model_len=2048,
        engine_kwargs={"kv_cache_memory_bytes": GIB, "enable_sleep_mode": True} | EAGER,
    )
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
        ballast = fill_card(leaving=GIB // 2)
        sampler._core.backend._engine._resources.wake_and_shut_down()
    del ballast
    torch.cuda.empty_cache()
    assert free_bytes(model.device) < torch.cuda.mem_get_info()[0] + GIB // 2
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
        for _ in range(2):
            assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP
    print("The second engine agrees.")


def test_sleep_frees_memory_under_expandable_segments_and_an_exit_while_asleep_is_clean(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # read when a process starts
    output = run_python("-m", "tests.gpu.test_memory_gpu")
    assert "The engine is asleep." in output
    assert "freed only" not in output
    assert "Traceback" not in output
    assert "Its sleeping cache was left alone: True" in output  # freeing it crashes, though only now and then


if __name__ == "__main__":
    logging.basicConfig()
    atexit.register(lambda: print("Its sleeping cache was left alone:", torch.cuda.memory_reserved() > 0.9 * GIB))
    options = {"kv_cache_memory_bytes": GIB, "enable_sleep_mode": True}
    model = gpu_model()
    sampler = RolloutSampler(
        model, tiny_tokenizer(), RolloutConfig(decoder="engine", max_model_len=2048, engine_kwargs=options | EAGER)
    )
    assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP
    print("The engine is asleep.")
