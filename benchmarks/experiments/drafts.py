"""Time drafts on a small model that is first taught to repeat its prompt: `python -m benchmarks.experiments.drafts`."""

import argparse
import json
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import copying
from benchmarks.common.decoders import rebuilt, through
from benchmarks.common.machine import machine
from rollout import RolloutConfig, RolloutSampler, Sampling

_REPEATS, _SLIPS, _GROUP_SIZE = 12, 0.1, 8


def measure(sampler: RolloutSampler, groups: int, runs: int = 5) -> dict[str, Any]:
    """Both decoders draw from the same seeds. The first run of each is a warm-up."""
    prompts = copying.prompts()[:groups]["prompt"]
    sampling = Sampling(max_tokens=_REPEATS * (copying.LENGTH + 1), ignore_eos=True)
    state, found, tokens = sampler.state_dict(), {}, []
    for name, setting in (("no_drafts", False), ("drafts", "auto")):
        decoder, seconds = cache(partial(rebuilt, sampler, setting)), []
        for _ in range(1 + runs):
            sampler.load_state_dict(state)
            began = time.perf_counter()
            completions = through(sampler, decoder, partial(sampler.generate, prompts, sampling, n=_GROUP_SIZE))
            seconds.append(time.perf_counter() - began)
        found[f"{name}_seconds"] = round(median(seconds[1:]), 4)
        tokens.append([one.token_ids for one in completions])
    drawn, accepted = sampler.stats.completion_tokens, sampler.stats.accepted_drafts
    equal = sum(without == drafted for without, drafted in zip(*tokens, strict=True))
    return found | {"tokens_per_step": round(drawn / (drawn - accepted), 2), "equal_rows": equal}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copying.write_model(folder, repeats=_REPEATS, slips=_SLIPS)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", device_map="cuda")
        config = RolloutConfig(decoder="resident", max_model_len=512, engine_kwargs={"kv_cache_memory_bytes": 1 << 30})
        with RolloutSampler(model, AutoTokenizer.from_pretrained(folder), config) as sampler:
            by_rows = {groups * _GROUP_SIZE: measure(sampler, groups) for groups in (1, 4, 16)}
    text = json.dumps({"machine": machine(), "rows": by_rows}, indent=1)
    print(text)
    if args.output:
        args.output.write_text(text + "\n")


if __name__ == "__main__":
    main()
