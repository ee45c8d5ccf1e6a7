"""Samples one or two models on a checked run's prompts, and saves the samples and a report."""

import copy
import gc
import json
import os
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm

from recipes.config.settings import Setting
from recipes.config.values import convert
from recipes.problems import Findings
from recipes.run.base_model import find_base
from recipes.run.breakdown import labels_of
from recipes.run.checks import Run, load_model_files, prepare
from recipes.run.evaluator import Evaluator
from recipes.run.folders import settings_of
from recipes.run.functions import numbered
from recipes.run.models import is_adapter, quantised_base_of
from recipes.run.report import as_text
from recipes.run.results import Options, write_report
from recipes.run.scores import Sample
from recipes.run.training import build_trainer, load_model
from trainers.checkpoints.files import next_free

# Keys that matter only to training. Some would load a second model, start a tracker or need other processes.
_FOR_TRAINING = (
    "resume_from_checkpoint", "do_train", "eval_strategy", "evaluation_strategy", "eval_on_start", "beta", "report_to",
    "load_best_model_at_end", "save_strategy", "push_to_hub", "sync_ref_model", "deepspeed", "fsdp", "fsdp_config",
    "vllm_tensor_parallel_size", "dynamic_sampling", "max_staleness", "log_completions", "trainer",
    "normalize_advantages", "reward_clip_range", "callbacks", "token_loss_func", "lr_scheduler_type",
)  # fmt: skip
_STREAMED_PROMPTS = 1000
MAX_SAMPLES, MAX_TOTAL_SAMPLES = 1 << 14, 1 << 24  # for one prompt, whose samples are one batch, and for all prompts


def evaluate(settings: dict[str, Setting], folder: Path, only_check: bool = False) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("An evaluation is one process. Start it with `python`, not `accelerate launch`.")
    options = _take_options(settings)
    settings = {key: value for key, value in settings.items() if key not in _FOR_TRAINING}
    settings["do_eval"] = Setting("true", "eval")
    revisions = _choose_model(settings, options.model) if options.model else {}
    for name in filter(None, (options.model, options.baseline)):
        _prompt_as_in_training(settings, name)
    run = prepare(settings, folder, trains=False, baseline=options.baseline)
    options.reward_among(_reward_names(run))
    runs = {"model": run}
    if options.baseline:
        runs = {"baseline": _with_model(run, options.baseline, revisions)} | runs
    rows, count, source = _prompts(run, options)
    labels = labels_of(islice(rows, count), options.by) if options.by else []
    print(
        f"Evaluating on {count} {source}, with {options.samples} sample{'s' * (options.samples > 1)} each.", flush=True
    )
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
    write_report(groups, {role: _name_of(own) for role, own in runs.items()}, labels, options, output)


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


def _choose_model(settings: dict[str, Setting], name: str) -> dict[str, str]:
    """A revision in the recipe is of the recipe's own model. If that is not the one chosen, it is returned."""
    own, revision = settings.get("model_name_or_path"), settings.get("model_revision")
    settings["model_name_or_path"] = Setting(name, "`--model`")
    if own and revision and revision.words is None and own.value != _base_name(name):
        return {own.value: settings.pop("model_revision").value}
    return {}


def _prompt_as_in_training(settings: dict[str, Setting], name: str) -> None:
    """The model's run may have been given these as flags. Without them, it would be scored on other prompts."""
    before = settings_of(Path(name)) if os.path.isdir(name) else {}
    for key in ("system_prompt", "chat_template_kwargs"):
        if key not in settings and before.get(key) is not None:
            settings[key] = Setting(before[key], name)
            print(f"`{key}` is taken from the run of {name}.")


def _base_name(name: str) -> str:
    return find_base(name).name if is_adapter(name) else name


def _with_model(run: Run, name: str, revisions: dict[str, str]) -> Run:
    model, problems = run.config.model, Findings()
    with problems.catching(f"The baseline {name!r}", Exception):
        revision = (revisions | {model.model_name_or_path: model.model_revision}).get(_base_name(name), "main")
        model = replace(model, model_name_or_path=name, model_revision=revision)
        load_model_files(other := replace(run, config=replace(run.config, model=model)))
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


def _as_trained(run: Run) -> Run:
    """An adapter that was trained on a quantised base is evaluated on one."""
    if not run.adapter:
        return run
    args, model = copy.copy(run.config.args), copy.copy(run.config.model)
    for key, value in quantised_base_of(run.adapter).items():
        if key == "quantization":
            args.quantization = value
        elif key not in run.config.given:
            setattr(model, key, value)
    return replace(run, config=replace(run.config, args=args, model=model))


def _sample(run: Run, count: int, options: Options, path: Path) -> list[list[Sample]]:
    """Writes each sample to `path` as it arrives, and returns each prompt's samples without their text."""
    run = _as_trained(run)
    model = load_model(run).requires_grad_(False)  # so the memory plan leaves no room for gradients or an optimizer
    evaluator = build_trainer(Evaluator, run, model)
    groups = []
    try:
        sampled = evaluator.sample_groups(islice(run.train, count), options.samples)
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for index, group in enumerate(tqdm(sampled, _name_of(run), count, unit=" prompts", mininterval=1)):
                for sample in group:
                    score = sample["rewards"][options.reward_among(list(sample["rewards"]))]
                    sample["passed"] = None if score is None else score >= options.pass_threshold - 1e-6  # in float32
                    line = json.dumps({"index": index, **sample}, ensure_ascii=False, default=as_text)
                    print(line, file=file, flush=True)
                    del sample["prompt"], sample["completion"], sample["columns"]
                groups.append(group)
    finally:
        if evaluator.sampler:
            evaluator.sampler.close()
    return groups


def _reward_names(run: Run) -> list[str]:
    """Returns the names that TRL will give the rewards once it has loaded the model."""
    given = [one.split("/")[-1] if isinstance(one, str) else one.__name__ for one in run.rewards]
    classes = dict.fromkeys(one.reward_name for one in run.environments.values())
    return numbered([*given, *filter(None, classes), *([run.agent_func.__name__] if run.agent_func else [])])
