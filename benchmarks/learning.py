"""Train one recipe with Volley and with stock TRL, and draw both reward curves against the clock.

    python -m benchmarks.learning --config word_problems --chart curves.png [--KEY VALUE ...]

Any other flag is a key of the recipe, as for `volley train`, and applies to every arm.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import learning_report
from benchmarks.common import copying, recipe_runs
from benchmarks.common.machine import machine
from benchmarks.common.processes import in_processes

_ARM_FLAGS = {
    "volley": [],
    "trl": [],
    "dynamic": ["--dynamic_sampling=8"],
    "fp8": ["--quantization=fp8", "--kv_cache_dtype=fp8"],
}
_COPYING = {
    "dataset_name": f"{copying.__file__}:prompts",
    "reward_funcs": f"{copying.__name__}:share_copied",
    "max_steps": 20,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 128,
    "max_completion_length": copying.LENGTH + 1,
    "vllm_max_model_length": 128 + copying.LENGTH + 1,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--config", required=True, help="a recipe's file or name, or `copy` for a tiny model that needs no download")
    add("--arms", nargs="+", default=["volley", "trl"], choices=_ARM_FLAGS, help="the last two are Volley's options")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--output", type=Path, help="write the results here as JSON")
    learning_report.add_options(parser)
    args, flags = parser.parse_known_args(argv)

    results: dict[str, Any] = {"task": args.config, "flags": flags, "machine": machine()}
    results |= {"cores": len(os.sched_getaffinity(0)), "runs": {arm: [] for arm in args.arms}}
    with tempfile.TemporaryDirectory() as folder:
        recipe = args.config
        if recipe == "copy":
            copying.write_model(folder)
            recipe = str(Path(folder, "copy.yaml"))
            Path(recipe).write_text(json.dumps(_COPYING | {"model_name_or_path": folder}))
        calls = [
            (arm, recipe, [*flags, *_ARM_FLAGS[arm], f"--seed={seed}"]) for seed in args.seeds for arm in args.arms
        ]
        for (arm, *_), run in zip(calls, in_processes(recipe_runs.train, calls), strict=True):
            results["runs"][arm].append(run)
            if args.output:
                args.output.write_text(json.dumps(results) + "\n")
    learning_report.show(results, args)


if __name__ == "__main__":
    main()
