"""Results of `benchmarks.rollout` as a table: `python -m benchmarks.report RESULTS...`."""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any


def seconds(arm: dict[str, Any]) -> float:
    return median(arm["seconds"])


def linear_attention(results: dict[str, Any]) -> list[str]:
    return [f"TRL's linear attention: {kernels}."] if (kernels := results.get("linear_attention")) else []


def table(results: dict[str, Any]) -> str:
    lines = [
        f"{results['model']} on {results['machine']}",
        *linear_attention(results),
        "",
        "| Workload | Arm | Seconds | Runs | Volley is faster by | Gap per token | Gap per sequence |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, arms in results["workloads"].items():
        for arm, found in sorted(arms.items(), key=lambda item: -seconds(item[1])):
            ratio = f"{seconds(found) / seconds(arms['volley']):.2f}x" if "volley" in arms and arm != "volley" else ""
            cells = [name, arm, f"{seconds(found):.2f}", len(found["seconds"]), ratio]
            lines.append(
                "| "
                + " | ".join(map(str, [*cells, f"{found['token_gap']:.4f}", f"{found['sequence_gap']:.2f}"]))
                + " |"
            )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    args, loaded = parser.parse_args(argv), []
    for path in args.results:
        if "workloads" in (results := json.loads(path.read_text())):
            loaded.append(results)
        else:
            print(f"{path} is skipped: it is not from `benchmarks.rollout`.", file=sys.stderr)
    print("\n\n".join(map(table, loaded)))


if __name__ == "__main__":
    main()
