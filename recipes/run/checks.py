"""Everything that can be found wrong before a model loads."""

import logging
import os
import re
import sys
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from pyarrow import ArrowException
from transformers.integrations import get_reporting_integration_callbacks
from transformers.utils import get_json_schema
from transformers.utils.logging import disable_progress_bar
from trl.chat_template_utils import supports_tool_calling

from recipes.config.build import Config, build_config
from recipes.config.settings import Setting
from recipes.data import split
from recipes.data.files import Source
from recipes.data.generated import only_first_rows, splits_of
from recipes.data.rows import STREAM_ROWS_CHECKED, DataNeeds, prepare_rows
from recipes.data.sources import Splits, find_splits
from recipes.data.text import read_lines
from recipes.problems import Findings, Problems
from recipes.run.base_model import Base, find_base, find_base_to_resume, find_start
from recipes.run.checkpoints import choose_checkpoint
from recipes.run.environments import Environment, find_environment
from recipes.run.folders import check_same_run, model_of_run
from recipes.run.functions import (
    Reward,
    agent_columns,
    check_call,
    find_callback,
    find_function,
    find_reward,
    guard_agent,
    guard_rollout,
    naming_errors,
    numbered,
)
from recipes.run.held_out import KeyedRows, divide, divide_as_recorded, has_record, leave_out_trained
from recipes.run.models import (
    is_adapter,
    read_config,
    read_processor,
    settings_of_adapter,
    template_drops,
    with_adapters_base,
)
from recipes.tasks import NEED_CHAT, NEED_MATH, TOOLS
from trainers.generation.agents import REWARD_COLUMN
from trainers.setup.constraints import check_constrained_run, run_constraint
from trainers.setup.overlong import PromptLimit, model_context

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """Everything that the trainer is built from, except the model's weights."""

    config: Config
    trains: bool = True
    """False for an evaluation, which needs neither a whole batch of prompts nor a number of steps."""
    adapter: str | None = None
    """The adapter to evaluate, or to train further, on top of the config's model."""
    baseline: str | None = None
    """A second model to evaluate on the same prompts."""
    checkpoint: Path | None = None
    rewards: list[Any] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    environments: dict[str | None, Environment] = field(default_factory=dict)
    """The environments, by the name that a row gives. One that serves every row has the key None."""
    rollout_func: Any = None
    agent_func: Any = None
    token_loss_func: Any = None
    callbacks: list[Any] = field(default_factory=list)
    processor: Any = None
    context: int | None = None
    train: Any = None
    test: Any = None
    is_split_certain: bool = True
    """False if the test rows are unseen only as long as the data is the same as in an earlier run."""

    @property
    def all_tools(self) -> list[Any]:
        return self.tools + [tool for environment in self.environments.values() for tool in environment.tools]


def prepare(settings: dict[str, Setting], folder: Path, trains: bool = True, baseline: str | None = None) -> Run:
    """Checks and loads a run, or raises `Problems` with every mistake found. `folder` is the recipe's folder."""
    if not sys.stderr.isatty():
        disable_progress_bar()  # in a log file, loading the weights alone would fill a screen
    problems = Findings()
    if trains:
        with problems.catching("The settings of the adapter's run", Exception):
            settings = with_adapters_base(settings)
    config = build_config(settings, folder, problems)
    run = Run(config, trains, baseline=baseline)
    _find_functions(run, problems)
    if config.args:
        if (column := config.args.constraint_column) or run_constraint(config.args):
            with problems.catching():
                check_constrained_run(column, run.all_tools, run.rollout_func or run.agent_func)
        _check_output(config.args, problems)
        with problems.catching():
            _find_checkpoint(run)
    if config.model and not config.model.model_name_or_path:
        problems.append("No model is given. Set `model_name_or_path`.")
    elif config.model:
        with problems.catching(f"The model {config.model.model_name_or_path!r}", Exception):
            load_model_files(run)
    if config.mixture and not (config.recipe.dataset_name or config.mixture.datasets):
        if not isinstance(config.recipe.environment_factory, str):
            problems.append("No data is given. Set `dataset_name` to a file, a folder or a dataset on the hub.")
        elif config.args:
            with problems.catching():
                _leave_prompts_to_environment(run)
    elif config.mixture:
        subject = "`datasets`" if config.mixture.datasets else f"The data {config.recipe.dataset_name!r}"
        with problems.catching(subject, Exception), only_first_rows():
            _load_data(run)
    if run.checkpoint and config.model:  # after the data, which may decide `shuffle_dataset`
        with problems.catching():
            check_same_run(run.checkpoint, config.resolved)
    problems.raise_any()
    return run


def _find_functions(run: Run, problems: Findings) -> None:
    recipe, args = run.config.recipe, run.config.args
    given = recipe.environment_factory or {}
    factories = given if isinstance(given, dict) else {None: given}
    for key, name in factories.items():
        with problems.catching(f"The environment `{name}`"):
            run.environments[key] = find_environment(name)
    may_score = len(run.environments) < len(factories) or any(one.reward_name for one in run.environments.values())
    if recipe.rollout_func:
        with problems.catching(f"The rollout function `{recipe.rollout_func}`"):
            run.rollout_func = guard_rollout(find_function(recipe.rollout_func, {}))
    if recipe.agent_func:
        may_score = True
        with problems.catching(f"The agent `{recipe.agent_func}`"):
            run.agent_func = guard_agent(find_function(recipe.agent_func, {}))
            if others := [key for key in ("tools", "environment_factory", "rollout_func") if getattr(recipe, key)]:
                raise ValueError(f"it plays its own episodes, so leave out `{others[0]}`.")

    names = recipe.reward_funcs or []
    run.rewards = [recipe.reward_model_name_or_path] if recipe.reward_model_name_or_path else []
    if not (count := len(run.rewards) + len(names)) and not may_score:
        other = ", or give the environment a `get_reward` method" if factories else ""
        problems.append(f"No reward is given. Set `reward_funcs`, for example to [rewards.py:correct]{other}.")
    elif args and args.reward_weights is not None and len(args.reward_weights) != count:
        problems.append(f"`reward_weights` has {len(args.reward_weights)} weights, for {count} rewards.")
    for name in names:
        with problems.catching(f"The reward `{name}`"):
            run.rewards.append(find_reward(name, recipe))
            if name in NEED_MATH and not find_spec("math_verify"):
                raise ValueError("it needs math-verify. Install this package's `math` extra.")
    for reward, name in zip(run.rewards, numbered([getattr(one, "__name__", one) for one in run.rewards]), strict=True):
        if isinstance(reward, Reward):
            reward.__name__ = name  # TRL would log one mean for all rewards of a name
    if recipe.token_loss_func:
        with problems.catching(f"The loss `{recipe.token_loss_func}`"):
            run.token_loss_func = find_function(recipe.token_loss_func, {})
            check_call(run.token_loss_func, 1, "it is called with one argument, which has a pass's tokens.")
    for name in recipe.callbacks:
        with problems.catching(f"The callback `{name}`"):
            run.callbacks.append(find_callback(name))
    for name in recipe.tools:
        with problems.catching(f"The tool `{name}`", Exception):
            get_json_schema(tool := find_function(name, TOOLS))  # from its type hints and docstring
            run.tools.append(tool)


def _check_output(args: Any, problems: Findings) -> None:
    with problems.catching("`report_to`", Exception):
        for callback in get_reporting_integration_callbacks(args.report_to):
            callback()  # raises where its package is missing
    output = Path(args.output_dir).absolute()
    existing = next(path for path in (output, *output.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        problems.append(f"`output_dir` cannot be made, because {existing} is not a folder that can be written to.")


def _find_checkpoint(run: Run) -> None:
    model, resolved = run.config.model, run.config.resolved
    if checkpoint := choose_checkpoint(run.config.args):
        run.checkpoint = checkpoint
        if model and (name := model.model_name_or_path):
            model.model_name_or_path = resolved["model_name_or_path"] = model_of_run(checkpoint, name)


def load_model_files(run: Run) -> None:
    """Reads all but the weights. If the model is an adapter, its base becomes the config's model."""
    config, model = run.config, run.config.model
    name = find_start(run.checkpoint, model.model_name_or_path) if run.checkpoint else model.model_name_or_path
    base = Base(name, None)
    run.adapter = name if is_adapter(name) else None
    if run.adapter:
        base = find_base(name)
        if run.trains:
            config.resolved.update(settings_of_adapter(name, config.resolved, config.given))
    model.model_name_or_path, model.model_revision = base.name, base.revision or model.model_revision
    if run.checkpoint:
        base = find_base_to_resume(run.checkpoint, base.name, config.args.beta and not config.args.sync_ref_model)
        model.model_name_or_path, model.model_revision = base.name, base.revision or model.model_revision
    _load_processor(run)


def _load_processor(run: Run) -> None:
    recipe, args, model = run.config.recipe, run.config.args, run.config.model
    name = model.model_name_or_path
    options = {"revision": model.model_revision, "trust_remote_code": run.config.resolved["trust_remote_code"]}
    shape = read_config(name, options)
    processor = read_processor(name, str(run.checkpoint) if run.checkpoint else run.adapter, shape, options)
    if recipe.chat_template:
        template = _read_template(recipe.chat_template)
        processor.chat_template = getattr(processor, "tokenizer", processor).chat_template = template
    if (run.tools or run.environments) and not supports_tool_calling(processor):
        raise ValueError("its chat template cannot write tool calls. Choose another model, or set `chat_template`.")
    run.processor = processor
    if args:
        _set_context(run, model_context(shape))


def _set_context(run: Run, positions: int | None) -> None:
    args = run.config.args
    if positions and (args.vllm_max_model_length or 0) > positions:
        if not run.config.context_is_derived:
            raise ValueError(f"it has {positions} positions, so `vllm_max_model_length` can be no more.")
        logger.warning("`vllm_max_model_length` is lowered to the model's %d positions.", positions)
        args.vllm_max_model_length = run.config.resolved["vllm_max_model_length"] = positions
    run.context = args.vllm_max_model_length or positions


def _read_template(template: str) -> str:
    if re.search(r"\{[{%]", template):
        return template
    if os.path.isfile(template):
        return "".join(read_lines(Path(template)))
    raise ValueError(f"`chat_template` is neither a Jinja template nor a file: {template!r:.80}.")


def _load_data(run: Run) -> None:
    recipe, args, mixture = run.config.recipe, run.config.args, run.config.mixture
    if mixture.datasets and recipe.dataset_name:
        logger.warning("`dataset_name` is ignored, because `datasets` is given.")
    splits = _find_splits(recipe, mixture)
    needs = _data_needs(run)

    train, test = recipe.dataset_train_split, recipe.dataset_test_split
    if train not in splits:
        raise ValueError(f"it has no split {train!r}. Set `dataset_train_split` to one of: {', '.join(splits)}.")
    data = _read_split(run, splits[train], needs)
    if isinstance(data.rows, Dataset):
        settings, models = run.config.resolved, _models_of(run)
        is_left_open = not run.trains and run.config.given.isdisjoint(("test_split_size", "dataset_test_split"))
        recorded = divide_as_recorded(data, models) if is_left_open else None
        division = recorded or divide(data, settings, models, run.checkpoint)
        run.train, run.test, run.is_split_certain = division.train, division.test, division.is_certain
        run.config.resolved[split.FILE] = division.split
        trained = division.split.trained if division.split else data.keys
    elif mixture.test_split_size:
        raise ValueError("`test_split_size` cannot divide a stream. Name a split with `dataset_test_split`.")
    else:
        run.train, trained = data.rows, data.keys

    if not args:
        return
    if run.test is None and args.do_eval and test in splits:
        data = _read_split(run, splits[test], needs)
        run.test = leave_out_trained(data, trained, test) if isinstance(data.rows, Dataset) else data.rows
    elif run.test is None and not run.trains and test != "test":  # without the default, it takes the training prompts
        raise ValueError(f"it has no split {test!r}. Set `dataset_test_split` to one of: {', '.join(splits)}.")
    _check_fit(run, f"it has no split {test!r} to evaluate on, only: {', '.join(splits)}")


def _find_splits(recipe: Any, mixture: Any) -> Splits:
    if mixture.datasets or ".py:" not in recipe.dataset_name:
        return find_splits(recipe, mixture)
    check_call(function := find_function(recipe.dataset_name, {}), 0, "it is called with no arguments.")
    with naming_errors("it"):
        return splits_of(function, recipe.dataset_name, recipe.dataset_train_split)


def _read_split(run: Run, read: Callable[[], Source], needs: DataNeeds) -> KeyedRows:
    args = run.config.args
    keys = array("Q")
    dropped: list[int] = []
    try:
        source = read()
        if source.keeps_order and args:
            args.shuffle_dataset = run.config.resolved["shuffle_dataset"] = False
        rows = prepare_rows(source, needs, keys)
        # A rollout function or an agent makes its own prompts, so a long one may be no mistake.
        makes_prompts = run.config.recipe.rollout_func or run.config.recipe.agent_func
        if run.context and not (makes_prompts and args.overlong_prompts == "error"):
            tools = {name: run.tools + one.tools for name, one in run.environments.items() if name is not None}
            limit = PromptLimit(args, run.processor, run.context, {"tools": tools or run.all_tools})
            if isinstance(rows, Dataset):
                rows, dropped = limit.apply(rows, source.name, source.locate), limit.dropped
            elif args.overlong_prompts != "drop":  # the trainer fits a stream as it is read, and counts what it drops
                deque(islice(limit.apply(rows, source.name), STREAM_ROWS_CHECKED), maxlen=0)
    except ArrowException:
        raise
    except ValueError as error:  # these name the file themselves
        raise Problems(*(error.args if isinstance(error, Problems) else [str(error)])) from error
    return KeyedRows(rows, np.asarray(keys), dropped)


def _models_of(run: Run) -> list[str]:
    """Returns the models whose earlier runs limit which prompts may be held out."""
    models = [name for name in (run.adapter or run.config.resolved["model_name_or_path"], run.baseline) if name]
    if run.trains or not run.config.args or any(has_record(Path(name)) for name in models):
        return models
    # The model that the recipe's run started from, or a merged adapter, is scored on the prompts that the run held out.
    output = Path(run.config.args.output_dir)
    if has_record(output) and split.Split.read(output / split.FILE).size == run.config.mixture.test_split_size:
        return [*models, str(output)]
    return models


def _leave_prompts_to_environment(run: Run) -> None:
    """Sets the training data to one batch of empty prompts, to which each environment's `reset` adds its text."""
    recipe, args = run.config.recipe, run.config.args
    problems = Findings()
    if args.max_steps < 0 and run.trains:
        problems.append("Without data there are no epochs, so `max_steps` must be set.")
    if run.config.mixture.test_split_size:
        problems.append("`test_split_size` has no rows to hold out. Set `dataset_name`.")
    for column, user in _data_needs(run).required.items():
        problems.append(f"There is no data with a column `{column}`, which {user}. Set `dataset_name`.")
    problems.raise_any()
    system = [{"role": "system", "content": recipe.system_prompt}] if recipe.system_prompt else []
    count = args.generation_batch_size // args.num_generations
    run.train = Dataset.from_dict({"prompt": [[*system, {"role": "user", "content": ""}]] * count})
    _check_fit(run, "there is none to evaluate on")


def _data_needs(run: Run) -> DataNeeds:
    recipe = run.config.recipe
    rewards = [reward for reward in run.rewards if isinstance(reward, Reward)]
    needed = {
        name: f"the reward `{reward.__name__}` takes"
        for reward in rewards
        for name, required in reward.columns.items()
        if required and not recipe.rollout_func  # which may return it
    }
    of_agent = agent_columns(run.agent_func) if run.agent_func else {}
    if recipe.agent_func:
        needed.pop(REWARD_COLUMN, None)  # the trainer adds it
        needed |= dict.fromkeys(filter(of_agent.get, of_agent), f"the agent `{recipe.agent_func}` takes")
    if recipe.environment_factory:
        needed.pop("environments", None)  # the trainer passes these
    for one in run.environments.values():
        required = [name for name, is_required in one.columns.items() if is_required and name != "prompt"]
        needed |= dict.fromkeys(required, f"`reset` of `{one.name}` takes")
    if names := tuple(recipe.environment_factory) if isinstance(recipe.environment_factory, dict) else ():
        needed["environment"] = "chooses among those of `environment_factory`"
    if schema_column := run.config.resolved.get("constraint_column"):
        needed[schema_column] = "`constraint_column` names"
    players = [one.columns for one in run.environments.values()] + ([of_agent] if run.agent_func else [])
    optional = (*(name for reward in rewards for name in reward.columns), *of_agent)
    as_chat = recipe.system_prompt is not None or bool(
        recipe.chat_template or recipe.tools or recipe.environment_factory
    )
    return DataNeeds(
        recipe.dataset_prompt_column, needed, optional, recipe.system_prompt, as_chat, schema_column, names,
        template_drops=partial(template_drops, run.processor) if run.processor is not None else None,
        reset_columns=tuple(map(tuple, players)),
    )  # fmt: skip


def _check_fit(run: Run, no_test_split: str) -> None:
    """Raises `Problems` unless the data, settings, rewards and model go together."""
    recipe, args = run.config.recipe, run.config.args
    problems = Findings()
    prompts = args.generation_batch_size // args.num_generations
    if run.trains and isinstance(run.train, Dataset) and len(run.train) < prompts:
        problems.append(
            f"Each batch takes {prompts} prompts, but there are only {len(run.train)} to train on. "
            "Add rows, or lower `per_device_train_batch_size`."
        )
    if run.trains and not isinstance(run.train, Dataset) and args.max_steps < 0:
        problems.append("A stream has no length, so `max_steps` must be set.")

    first = next(iter(run.train if run.trains or run.test is None else run.test), None)
    if first is None:
        raise ValueError("no rows are left to train on.")
    for key, environment in run.environments.items():
        with problems.catching(f"The environment `{environment.name}`"):
            environment.check_columns([name for name in first if key is None or name != "environment"])
    has_template = bool(getattr(run.processor, "chat_template", None))
    if not isinstance(first["prompt"], str):
        if run.processor is not None and not has_template:
            problems.append("The prompts are chat messages, but the model has no chat template. Set `chat_template`.")
    elif needing := sorted(NEED_CHAT.intersection(recipe.reward_funcs or [])):
        problems.append(f'The reward `{needing[0]}` needs chat prompts. Set `system_prompt` ("" for none).')
    elif has_template and not recipe.agent_func:
        logger.warning('Plain prompts skip the chat template. To use it, set `system_prompt` ("" for none).')
    if (
        run.processor is not None
        and not hasattr(run.processor, "tokenizer")
        and (first.get("image") or first.get("images"))
    ):
        problems.append("The data has images, but the model takes only text.")

    group = args.num_generations_eval or args.num_generations
    rows = args.per_device_eval_batch_size * args.world_size
    if run.trains and run.test is None and (args.do_eval or args.eval_on_start):
        fix = "Set `test_split_size` or `dataset_test_split`"
        if args.eval_strategy != "no" or args.eval_on_start:
            problems.append(f"The data cannot serve: {no_test_split}. {fix}.")
        else:
            logger.warning("`do_eval` is ignored: %s. %s.", no_test_split, fix)
    elif run.trains and run.test is not None and rows % group:
        problems.append(f"`per_device_eval_batch_size` gives {rows} rows, which groups of {group} do not divide.")
    problems.raise_any()
