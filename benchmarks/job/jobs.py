"""The jobs that are timed, and what a run of one is told."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.job.arms import VARIANTS

_QUANTIZATIONS = ("none", "nf4", "nf4-double")


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    """A shape, which gets random weights, or a checkpoint's name or folder."""
    dtype: str = "bfloat16"
    quantization: str = "none"
    lora: int = 0
    """The rank of a LoRA on every linear layer. With 0, all weights are trained."""
    attention_only: bool = False
    """Whether the LoRA leaves the MLPs or the experts out."""
    prompts: int = 1
    group: int = 8
    micro_batch: int = 8
    prompt_tokens: int
    image_tokens: int = 0
    tokens: int
    """The length of every completion, or the limit if `median` is set."""
    median: int = 0
    """If set, the completions have log-normal lengths around it."""
    drawn: int = 0
    """If set, only so many of a completion's last tokens are sampled. The others are made up, and are their prompt."""
    gib: float
    """The GPU memory that each arm has."""
    kv_gib: float
    """The KV cache of TRL and Unsloth. Volley plans its own."""
    fill: bool = False
    """Whether the rest of the card is filled, so that `gib` is all that is free."""
    cold: bool = False
    """Whether the run starts with empty compile caches."""

    def __post_init__(self) -> None:
        if self.quantization not in _QUANTIZATIONS:
            raise ValueError(f"`quantization` must be one of {', '.join(_QUANTIZATIONS)}, not {self.quantization!r}.")
        if self.micro_batch < 1 or self.rows % self.micro_batch:
            raise ValueError(f"`micro_batch` must divide the {self.rows} rows, and {self.micro_batch} does not.")
        if self.drawn > self.tokens or (self.drawn and self.median):
            raise ValueError("`drawn` must be at most `tokens`, and cannot be combined with `median`.")
        if self.image_tokens and (self.drawn or self.median):
            raise ValueError("`image_tokens` cannot be combined with `drawn` or `median`.")

    @property
    def rows(self) -> int:
        return self.prompts * self.group

    @property
    def max_length(self) -> int:
        """The longest row, with room for a chat template."""
        return self.image_tokens + self.prompt_tokens + self.tokens + (64 if self.image_tokens else 32)


_SHORT = Job(
    model="qwen2.5-1.5b", prompts=16, group=16, micro_batch=16, prompt_tokens=192, tokens=512, gib=44, kv_gib=6
)
_SMALL_CARD = Job(
    model="qwen3-4b", quantization="nf4-double", lora=16, prompt_tokens=128, tokens=896, gib=7.5, kv_gib=1.5, fill=True
)
_EXPERTS = replace(_SHORT, model="qwen3-30b-a3b-8-layers", lora=16, attention_only=True, prompts=8, gib=34, kv_gib=2)
JOBS = {
    "default": Job(model="qwen3-0.6b", dtype="float32", prompt_tokens=100, tokens=512, gib=18, kv_gib=1),
    "word-problems": Job(
        model="qwen2.5-0.5b", dtype="float32", prompts=16, prompt_tokens=64, tokens=192, gib=23, kv_gib=1
    ),
    "notebook": Job(model="qwen3-4b", lora=32, prompt_tokens=128, tokens=1024, gib=28, kv_gib=2),
    "qlora": replace(_SHORT, model="qwen2.5-7b", quantization="nf4", lora=16, prompts=2, group=8, gib=23, kv_gib=1),
    "short": _SHORT,
    "short-7b": replace(_SHORT, model="qwen2.5-7b", lora=16, gib=56, kv_gib=11),
    "short-qwen3.5": replace(_SHORT, model="qwen3.5-2b", gib=42, kv_gib=15),
    "long": replace(_SHORT, prompt_tokens=2048, gib=48),
    "image": replace(_SHORT, model="qwen3.5-2b", prompt_tokens=64, image_tokens=1024, tokens=256, gib=56, kv_gib=11),
    "reasoning": Job(
        model="qwen2.5-7b",
        lora=16,
        prompts=8,
        group=16,
        micro_batch=2,
        prompt_tokens=256,
        tokens=8192,
        median=2000,
        gib=126,
        kv_gib=12,
    ),
    "experts": _EXPERTS,
    "experts-30b": replace(_EXPERTS, model="qwen3-30b-a3b", gib=78, kv_gib=8, fill=True),
    "gpt-oss": Job(
        model="gpt-oss-20b", lora=32, attention_only=True, prompt_tokens=128, tokens=1024, gib=126, kv_gib=2
    ),
    "fit-4b": _SMALL_CARD,
    "fit-14b": replace(_SMALL_CARD, model="qwen3-14b", gib=15),
    "fit-8b-long": replace(
        _SMALL_CARD, model="qwen3-8b", group=2, micro_batch=1, prompt_tokens=256, tokens=32512, drawn=128, gib=23
    ),
    "fit-32b": Job(
        model="qwen3-32b",
        lora=16,
        prompts=2,
        micro_batch=1,
        prompt_tokens=5888,
        tokens=256,
        gib=78,
        kv_gib=5,
        fill=True,
    ),
}


def parse_job(text: str) -> Job:
    """Reads a job's name, and after a colon any fields to change, as in `notebook:gib=13,fill`."""
    name, _, changes = text.partition(":")
    if name not in JOBS:
        raise ValueError(f"There is no job {name!r}. The jobs are {', '.join(JOBS)}.")
    fields: dict[str, Any] = asdict(JOBS[name])
    for change in filter(None, changes.split(",")):
        field, _, value = change.partition("=")
        if field not in fields:
            raise ValueError(f"A job has no field {field!r}. The fields are {', '.join(fields)}.")
        kind = Job.__annotations__[field]
        if kind is bool and value not in ("", "true", "false"):
            raise ValueError(f"`{field}` must be true or false, not {value!r}.")
        fields[field] = value != "false" if kind is bool else kind(value)
    return Job(**fields)


def why_not(arm: str, job: Job) -> str | None:
    """Returns the reason why the script cannot run this job with this arm, if there is one."""
    if job.drawn and not arm.startswith("volley"):
        return "its `rollout_func` calls Volley's sampler"
    if arm == "loop" and (job.lora or job.image_tokens):
        return "the loop trains all weights, on text"
    if arm == "unsloth" and (not job.lora or job.attention_only or job.image_tokens):
        return "the script has Unsloth train only a LoRA on every linear layer, on text"
    return None


@dataclass(frozen=True, kw_only=True)
class Run:
    """All that a run's process is told."""

    job: Job
    arm: str
    folder: str
    """An empty folder of the run's own."""
    warm_ups: int
    steps: int
    seconds: float = math.inf
    """Once the timed steps have taken so long, no more follow."""
    volley_settings: dict[str, Any]
    profiles: bool = False
    """Whether one more step follows, which is profiled."""

    @property
    def is_volley(self) -> bool:
        """Whether the arm is Volley's trainer, in any variant."""
        return self.arm.startswith("volley")

    @property
    def variants(self) -> list[str]:
        return self.arm.split("+")[1:]

    @property
    def own_settings(self) -> dict[str, Any]:
        """What the variants and the command line add to the config of Volley's trainer."""
        added = {key: value for name in self.variants for key, value in VARIANTS[name].items()}
        return added | self.volley_settings if self.is_volley else {}

    @property
    def staleness(self) -> int:
        return self.own_settings.get("max_staleness", 0)

    @property
    def batches(self) -> int:
        """With staleness, more are started than are trained on, so that the sampler does not run dry."""
        return self.warm_ups + self.steps + self.profiles + self.staleness

    @property
    def memory_budget(self) -> str:
        """On a filled card, Volley has to find out what is free."""
        return "auto" if self.job.fill else f"{self.job.gib}GiB"

    @property
    def starts_alone(self) -> bool:
        return self.job.fill or self.job.cold
