"""The ways of sampling that are compared. Each runs in a process of its own, as a process holds one engine."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from benchmarks.common import checkpoints

Rows = list[list[int]]
Output = list[tuple[list[int], list[float]]]  # each row's tokens and logprobs
Arm = Callable[[Rows, list[int], list[Any]], Output]  # from each row's prompt, length, and image or None


class _Request(NamedTuple):
    prompt: list[int]
    length: int
    image: Any
    n: int = 1


@dataclass(frozen=True)
class Setup:
    model: str
    max_length: int
    rows: int
    kv_bytes: int
    image_token: int | None = None  # if any workload has images
    model_options: dict[str, Any] = field(default_factory=dict)

    @property
    def engine_options(self) -> dict[str, Any]:
        """What every vLLM arm is given. The fraction is unused beside a size in bytes."""
        return {
            "max_model_len": self.max_length,
            "max_num_seqs": self.rows,
            "kv_cache_memory_bytes": self.kv_bytes,
            "gpu_memory_utilization": 0.01,
            "enable_prefix_caching": True,
            "logprobs_mode": "processed_logprobs",
            "enforce_eager": not torch.cuda.is_available(),
        } | self.model_options

    def vllm_prompt(self, prompt: list[int], image: Any) -> dict[str, Any]:
        if image is None or self.image_token is None:
            return {"prompt_token_ids": prompt}
        ids = checkpoints.with_one_placeholder(prompt, self.image_token)
        return {"prompt_token_ids": ids, "multi_modal_data": {"image": image}}


def trl_arms(setup: Setup) -> dict[str, Arm]:
    """TRL's colocated call: one request for each row, text decoded, logprobs unpacked from dicts."""
    from trl.generation.vllm_generation import extract_logprobs
    from trl.trainer.utils import ensure_master_addr_port
    from vllm import LLM, SamplingParams

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    ensure_master_addr_port()
    # TRL's own engine settings. Its class takes neither a cache size in bytes nor a length for each row.
    batched_tokens = min(4096, setup.rows * setup.max_length)
    options = {"distributed_executor_backend": "external_launcher", "max_num_batched_tokens": batched_tokens}
    # TRL leaves the prefix cache to vLLM, which turns it off for some models with a recurrent state.
    llm = LLM(setup.model, **setup.engine_options | options | {"enable_prefix_caching": None})

    def call(requests: list[_Request]) -> Output:
        params = [SamplingParams(n=one.n, max_tokens=one.length, logprobs=0, ignore_eos=True) for one in requests]
        outputs = llm.generate([setup.vllm_prompt(one.prompt, one.image) for one in requests], params, use_tqdm=False)
        tokens = [list(completion.token_ids) for output in outputs for completion in output.outputs]
        return [(ids, [top[0] for top in row]) for ids, row in zip(tokens, extract_logprobs(outputs)[0], strict=True)]

    return {
        "trl": lambda *columns: call([_Request(*row) for row in zip(*columns, strict=True)]),
        "trl+dedupe": lambda *columns: call(_requests(*columns)),
    }


def lean_arms(setup: Setup, two_processes: bool) -> dict[str, Arm]:
    """The best plain vLLM call: one request for each group, no text, flat logprobs."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING=str(int(two_processes)), VLLM_WORKER_MULTIPROC_METHOD="spawn")
    from vllm import LLM, SamplingParams

    llm = LLM(setup.model, **setup.engine_options)
    lean = {"logprobs": 0, "ignore_eos": True, "detokenize": False, "flat_logprobs": True}

    def call(prompts: Rows, lengths: list[int], images: list[Any]) -> Output:
        requests = _requests(prompts, lengths, images)
        params = [SamplingParams(n=one.n, max_tokens=one.length, **lean) for one in requests]
        outputs = llm.generate([setup.vllm_prompt(one.prompt, one.image) for one in requests], params, use_tqdm=False)
        return [(list(c.token_ids), list(c.logprobs.logprobs)) for output in outputs for c in output.outputs]

    return {"lean-2proc" if two_processes else "lean": call}


def volley_arms(setup: Setup) -> dict[str, Arm]:
    from benchmarks.common.ablations import ablated
    from rollout import Prompt, RolloutConfig, RolloutSampler, Sampling

    on_gpu = torch.cuda.is_available()
    model = checkpoints.load_model(setup.model).to("cuda" if on_gpu else "cpu")  # where the decoder reads it
    config = RolloutConfig(
        decoder="resident" if on_gpu else "engine",
        max_model_len=setup.max_length,
        reserve=0,  # with room kept for training, a 7B sampler would sleep after every call
        engine_kwargs={"kv_cache_memory_bytes": setup.kv_bytes},
    )
    sampler = RolloutSampler(model, checkpoints.load_processing_class(setup.model, bool(setup.image_token)), config)
    sampler.sync_weights()

    def call(prompts: Rows, lengths: list[int], images: list[Any]) -> Output:
        columns = zip(prompts, lengths, images, strict=True)
        rows = [Prompt(prompt, max_tokens=length, images=image and [image]) for prompt, length, image in columns]
        return [(c.token_ids, c.logprobs) for c in sampler.generate(rows, Sampling(ignore_eos=True))]

    return {"volley": call, **(ablated(sampler, call) if on_gpu else {})}


def _requests(prompts: Rows, lengths: list[int], images: list[Any]) -> list[_Request]:
    """One for each run of equal rows."""
    runs = itertools.groupby(zip(prompts, lengths, images, strict=True))
    return [_Request(*row, n=len(list(copies))) for row, copies in runs]
