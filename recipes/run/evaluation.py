"""Samples one or two models on a checked run's prompts, and saves the samples and a report."""

import gc
import json
import math
import os
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from peft import PeftModel
from tqdm.auto import tqdm
from trl import get_quantization_config
from trl.trainer.utils import create_model_from_path

from recipes.config.settings import Setting
from recipes.config.values import convert
from recipes.problems import Findings, suggest
from recipes.run import scores
from recipes.run.checks import Run, load_processor, prepare
from recipes.run.evaluator import Evaluator, numbered
from recipes.run.models import base_of
from recipes.run.scores import Estimate, Sample
from recipes.run.training import build_trainer, model_options
from trainers.checkpoints.files import next_free

# Keys that matter only to training. Some would load a second model, start a tracker or need other processes.
_FOR_TRAINING = (
    "resume_from_checkpoint", "do_train", "eval_strategy", "evaluation_strategy", "eval_on_start", "beta", "report_to",
    "load_best_model_at_end", "save_strategy", "push_to_hub", "sync_ref_model", "deepspeed", "fsdp", "fsdp_config",
    "vllm_tensor_parallel_size", "dynamic_sampling", "max_staleness", "log_completions",
)  # fmt: skip
_STREAMED_PROMPTS = 1000
MAX_SAMPLES, MAX_TOTAL_SAMPLES = 1 << 14, 1 << 24  # for one prompt, whose samples are one batch, and for all prompts


@dataclass(frozen=True)
class Options:
    """The command's own flags."""

    model: str | None = None
    baseline: str | None = None
    samples: int = 8
    limit: int | None = None
    pass_reward: str | None = None
    pass_threshold: float = 1.0


def evaluate(settings: dict[str, Setting], folder: Path, only_check: bool = False) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("An evaluation is one process. Start it with `python`, not `accelerate launch`.")
    options = _take_options(settings)
    settings = {key: value for key, value in settings.items() if key not in _FOR_TRAINING}
    settings["do_eval"] = Setting("true", "eval")
    name = options.model or getattr(settings.get("model_name_or_path"), "value", None) or ""
    adapter = _choose_model(settings, name) if name else None
    run = prepare(settings, folder, trains=False, adapter=adapter, baseline=options.baseline)
    _pass_reward(_reward_names(run), options)
    runs = {"model": run}
    if options.baseline:
        runs = {"baseline": _with_model(run, options.baseline)} | runs
    rows, count, source = _prompts(run, options)
    print(f"Evaluating on {count} {source}, with {options.samples} samples each.", flush=True)
    if only_check:
        return

    output = next_free(Path(run.config.args.output_dir), "eval")
    output.mkdir(parents=True)
    run.config.args.output_dir = str(output)
    run.config.args.overlong_prompts = "error"  # so that both models get the same prompts
    groups = {}
    for role, own in runs.items():
        file = output / ("samples.jsonl" if role == "model" else "baseline_samples.jsonl")
        groups[role] = _sample(replace(own, train=rows), count, options, file)
        gc.collect()  # the next model needs this one's memory
    _report(groups, {role: _name_of(own) for role, own in runs.items()}, options, output)


def _take_options(settings: dict[str, Setting]) -> Options:
    values, problems = {}, Findings()
    for key, hint in Options.__annotations__.items():
        if setting := settings.pop(key, None):
            with problems.catching(f"`--{key}`"):
                values[key] = convert(setting, hint)
                if key in ("samples", "limit") and values[key] is not None and values[key] < 1:
                    raise ValueError("must be at least 1.")
                if key == "samples" and values[key] > MAX_SAMPLES:
                    raise ValueError(f"{values[key]} is over the limit of {MAX_SAMPLES}.")
    problems.raise_any()
    return Options(**values)


def _choose_model(settings: dict[str, Setting], name: str) -> str | None:
    """Sets the base model of `name` in the settings. Returns `name` if it is an adapter, and otherwise None."""
    if (base := base_of(name)) != getattr(settings.get("model_name_or_path"), "value", None):
        settings.pop("model_revision", None)  # it is the recipe's model's
    settings["model_name_or_path"] = Setting(base, "`--model`")
    return name if name != base else None


def _with_model(run: Run, name: str) -> Run:
    model, base = run.config.model, base_of(name)
    revision = model.model_revision if base == model.model_name_or_path else "main"
    model = replace(model, model_name_or_path=base, model_revision=revision)
    other = replace(run, config=replace(run.config, model=model), adapter=name if name != base else None)
    problems = Findings()
    with problems.catching(f"The baseline {name!r}", Exception):
        load_processor(other)
    problems.raise_any()
    return other


def _name_of(run: Run) -> str:
    return run.adapter or run.config.model.model_name_or_path


def _prompts(run: Run, options: Options) -> tuple[Any, int, str]:
    """Returns the rows to evaluate, their number and a description. `--limit` takes the same random rows every time."""
    rows, source = (run.train, "training prompts") if run.test is None else (run.test, "held-out prompts")
    if not run.is_split_certain:
        source = "prompts that are held out only if the data has not changed since the model's run"
    if not isinstance(rows, Dataset):
        most = _within_limit(options.limit or _STREAMED_PROMPTS, options)
        return rows, sum(1 for _ in islice(rows, most)), f"{source} from the start of the stream"
    if not (run.config.recipe.dataset_name or run.config.mixture.datasets):
        count = _within_limit(options.limit or 32, options)
        return rows.select([0] * count), count, "prompts from the environment"
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[: options.limit])
    return rows.select(chosen, keep_in_memory=True), _within_limit(len(chosen), options), source


def _within_limit(prompts: int, options: Options) -> int:
    if prompts * options.samples > MAX_TOTAL_SAMPLES:
        raise ValueError(
            f"{prompts} prompts with {options.samples} samples each are over the limit of {MAX_TOTAL_SAMPLES} samples. "
            "Lower `--limit` or `--samples`."
        )
    return prompts


def _load(run: Run) -> Any:
    options = model_options(run) | {"trust_remote_code": run.config.args.trust_remote_code}
    if quantization := get_quantization_config(run.config.model):
        options["quantization_config"] = quantization
    model = create_model_from_path(run.config.model.model_name_or_path, **options)
    model = PeftModel.from_pretrained(model, run.adapter) if run.adapter else model
    return model.requires_grad_(False)  # so the memory plan leaves no room for gradients or an optimizer


def _sample(run: Run, count: int, options: Options, path: Path) -> list[list[Sample]]:
    """Writes each sample to `path` as it arrives, and returns each prompt's samples without their text."""
    evaluator = build_trainer(Evaluator, run, _load(run))
    groups = []
    try:
        sampled = evaluator.sample_groups(islice(run.train, count), options.samples)
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for index, group in enumerate(tqdm(sampled, _name_of(run), count, unit=" prompts", mininterval=1)):
                for sample in group:
                    score = sample["rewards"][_pass_reward(list(sample["rewards"]), options)]
                    sample["passed"] = None if score is None else score >= options.pass_threshold - 1e-6  # in float32
                    line = json.dumps({"index": index, **sample}, ensure_ascii=False, default=_as_text)
                    print(line, file=file, flush=True)
                    del sample["prompt"], sample["completion"], sample["columns"]
                groups.append(group)
    finally:
        if evaluator.sampler:
            evaluator.sampler.close()
    return groups


def _as_text(value: Any) -> str:
    return "<image>" if hasattr(value, "getpixel") else str(value)


def _reward_names(run: Run) -> list[str]:
    """Returns the names that TRL will give the rewards once it has loaded the model."""
    given = [one.split("/")[-1] if isinstance(one, str) else one.__name__ for one in run.rewards]
    classes = dict.fromkeys(one.reward_name for one in run.environments.values())
    return numbered([*given, *filter(None, classes), *([run.agent_func.__name__] if run.agent_func else [])])


def _pass_reward(known: list[str], options: Options) -> str:
    """Returns the name of the reward that decides whether a sample passes."""
    if (name := options.pass_reward or known[0]) not in known:
        raise ValueError(f"`--pass_reward` must be one of {', '.join(known)}, not {name!r}.{suggest(name, known)}")
    return name


def _report(groups: dict[str, list[list[Sample]]], names: dict[str, Any], options: Options, output: Path) -> None:
    figures = {role: scores.by_prompt(own) for role, own in groups.items()}
    columns = {role: scores.summarise(own) for role, own in figures.items()}
    if "baseline" in figures:
        columns["difference"] = scores.compare(figures["model"], figures["baseline"])
    lengths = {role: [one["length"] for group in own for one in group] for role, own in groups.items()}
    spread = {role: np.percentile(own, [50, 95, 100], method="higher").tolist() for role, own in lengths.items()}
    pass_reward = _pass_reward(list(groups["model"][0][0]["rewards"]), options)

    report: dict[str, Any] = {"prompts": len(groups["model"]), "samples": options.samples}
    report |= {"pass_reward": pass_reward, "pass_threshold": options.pass_threshold}
    for role, column in columns.items():
        report[role] = {name: _as_json(estimate) for name, estimate in column.items()}
        if role in names:
            report[role] |= {
                "name": names[role],
                "lengths": dict(zip(("median", "p95", "max"), spread[role], strict=True)),
            }
    (output / "report.json").write_text(json.dumps(report, indent=2) + "\n")

    table = [["", *columns]]
    table += [[name, *(_cell(name, role, own[name]) for role, own in columns.items())] for name in columns["model"]]
    table.append(["median, p95, max", *(", ".join(map(str, own)) for own in spread.values()), ""][: len(table[0])])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("", *(f"{role}: {name}" for role, name in names.items()), "", sep="\n")
    print(*("   ".join(map(str.ljust, row, widths)).rstrip() for row in table), sep="\n")
    print(f"\nIntervals are 95%. A sample passes if `{pass_reward}` is at least {options.pass_threshold:g}.")
    print(*_advice(columns["model"], options.samples), f"The samples and report.json are in {output}", sep="\n")


def _as_json(estimate: Estimate) -> dict[str, float | None]:
    return {key: None if math.isnan(value) else value for key, value in estimate._asdict().items()}


def _cell(name: str, role: str, estimate: Estimate) -> str:
    sign = "+" if role == "difference" else ""
    form = sign + (".1%" if scores.is_share(name) else ".1f" if "length" in name else ".3f")
    value, low, high = (format(number, form) for number in estimate)
    if math.isnan(estimate.value):
        return "no scores"
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


def _advice(figures: dict[str, Estimate], samples: int) -> list[str]:
    """Returns lines of advice on whether the data can teach this model anything."""
    lines = []
    differ = figures["rewards differ"].value
    if samples > 1 and differ >= 0.2:
        lines.append(f"This model can learn from {differ:.0%} of these prompts: their samples' rewards differ.")
    elif samples > 1:
        fix = "Use easier prompts, a stronger model, or a reward with partial credit"
        fix = "Use harder prompts" if figures["always solved"].value > 0.5 else fix
        lines.append(f"There is little to learn: rewards differ between the samples of {differ:.0%} of prompts. {fix}.")
    if figures["cut off"].value > 0.5:
        lines.append("Most samples were cut off. Raise `max_completion_length`, or ask for shorter answers.")
    return lines
