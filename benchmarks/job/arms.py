"""The arms that can run a job: the trainers, and the variants of Volley that are joined to its name with a `+`."""

from typing import Any

PEERS = {"trl": "TRL", "trl-best": "TRL, tuned", "unsloth": "Unsloth"}
VARIANTS: dict[str, dict[str, Any]] = {  # with what each adds to the trainer's config
    "engine": {"decoder": "engine"},
    "no-vllm": {},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "stale": {"max_staleness": 3},
    "no-drafts": {"speculation": False},
    "replay": {},
}


def parse_arm(text: str) -> str:
    first, *variants = text.split("+")
    if text not in (*PEERS, "loop") and (first != "volley" or not set(variants) <= VARIANTS.keys()):
        raise ValueError(
            f"There is no arm {text!r}. The arms are volley, loop, {', '.join(PEERS)}, "
            f"and volley with any of +{', +'.join(VARIANTS)}."
        )
    return text
