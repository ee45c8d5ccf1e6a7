"""Recipes with an `environment_factory` or a `rollout_func`."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from recipes import __main__ as commands
from tests.helpers.launching import ROOT, save_tiny_model
from tests.helpers.recipes import checked, launch, metrics, refusal, save_model_that_says

RECIPE = """\
decoder: transformers
output_dir: run
max_steps: 2
learning_rate: 1e-3
per_device_train_batch_size: 4
num_generations: 4
max_completion_length: 120
gradient_checkpointing: false
pad_to_multiple_of: 4
logging_steps: 1
save_strategy: no
"""
AGENTS = '''\
from pathlib import Path

class Counter:
    def reset(self, prompt, start="0", **kwargs):
        self.count = int(start)
        with Path("resets").open("a") as file:
            print(type(self).__name__, start, prompt[0]["role"], file=file)
        return "Count."

    def add(self) -> int:
        """Add one."""
        self.count += 1
        return self.count

class Scored(Counter):
    def get_reward(self):
        return float(self.count)

def scored():
    return Scored()

def counted(environments):
    return [one.count for one in environments]

def twice(prompts, trainer):
    first = trainer.sampler.generate(prompts)
    second = trainer.sampler.generate([one.prompt_token_ids + one.token_ids + [9] for one in first])
    pairs = list(zip(first, second))
    return {
        "prompt_ids": [one.prompt_token_ids for one in first],
        "completion_ids": [a.token_ids + [9] + b.token_ids for a, b in pairs],
        "logprobs": [[*a.logprobs, 0.0, *b.logprobs] for a, b in pairs],
        "env_mask": [[1] * len(a.token_ids) + [0] + [1] * len(b.token_ids) for a, b in pairs],
        "last": [one.token_ids[-1] for one in second],
    }

def high(last):
    return [token / 260 for token in last]

class Unnamed(Scored):
    def reset(self, **row): return row["secret"]

class NoReset: ...
class NeedsPort(Scored):
    def __init__(self, port): ...
class Offline(Scored):
    def __init__(self): raise ConnectionError("no sandbox")
class Helper(Scored):
    def tidy(self, how): ...
class Narrow(Scored):
    def reset(self, start): ...
class Seeded(Scored):
    def reset(self, seed, **kwargs): ...
class Judged(Scored):
    def get_reward(self, answer): ...

async def awaited(prompts, trainer): ...
def raises(prompts, trainer): return trainer.sampler.generate(prompts, n=0)
def texts(prompts, trainer): return {"completions": prompts}
def repeats(prompts, trainer): return twice(prompts * 2, trainer)

async def chat(episode, prompt, start):
    from openai import AsyncOpenAI
    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        for text in (prompt, "Once more"):
            await client.chat.completions.create(model=episode.model, messages=[{"role": "user", "content": text}])
    return int(start) + len(episode.rows[0].text) / 1000
def doubled(agent_reward): return [2 * one for one in agent_reward]
async def lost(episode): raise KeyError("lost")
async def wants(episode, level): ...
'''
DATA = ("--dataset_name", "data.csv")


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Returns the flags for a model that either calls `add` or ends its turn."""
    call = json.dumps({"name": "add", "arguments": {}})
    phrases = [f"<tool_call>\n{call}\n</tool_call>", "<|im_end|>"]
    return save_model_that_says(tmp_path_factory.mktemp("caller"), phrases, "qwen3.jinja")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return "--model_name_or_path", save_tiny_model(tmp_path_factory.mktemp("plain")), "--max_completion_length", 3


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("recipe.yaml").write_text(RECIPE)
    Path("agents.py").write_text(AGENTS)
    Path("data.csv").write_text("prompt,start,environment\nOne,10,plain\nTwo,20,scored\n")


def resets():
    return set(Path("resets").read_text().splitlines())


def resolved(key):
    return yaml.safe_load(Path("run/resolved_config.yaml").read_text())[key]


def test_an_environment_needs_neither_data_nor_a_reward_function(caller):
    launch(*caller, "--environment_factory", "agents.py:Scored", "--system_prompt", "Use the tool.", "--max_steps", 6)
    assert resets() == {"Scored 0 system"}
    assert metrics("rewards/Scored/mean") == metrics("tools/call_frequency")
    assert max(metrics("grad_norm")) > 0
    assert resolved("environment_factory") == "agents.py:Scored"


def test_an_environments_reward_can_judge_an_evaluation(caller):
    flags = ("--environment_factory", "agents.py:scored", "--reward_funcs", "agents.py:counted", "--limit", 1)
    commands.main(["eval", "--config", "recipe.yaml", *map(str, (*caller, *flags)), "--pass_reward", "Scored"])
    assert json.loads(Path("run/eval-1/report.json").read_text())["pass_reward"] == "Scored"


def test_rows_choose_among_environments_beside_the_recipe_and_the_run_repeats(caller):
    Path("mine").mkdir()
    Path("agents.py").rename("mine/agents.py")
    named = "environment_factory: {plain: agents.py:Counter, scored: agents.py:scored}\nreward_funcs: agents.py:counted"
    Path("mine/recipe.yaml").write_text(RECIPE + named)
    launch(*caller, *DATA, config="mine/recipe.yaml")
    assert resets() == {"Counter 10 user", "Scored 20 user"}
    rewards = metrics("rewards/counted/mean")
    assert sorted(a - b for a, b in zip(rewards, metrics("tools/call_frequency"), strict=True)) == [10, 20]
    assert max(metrics("grad_norm")) > 0
    assert resolved("environment_factory") == {"plain": "mine/agents.py:Counter", "scored": "mine/agents.py:scored"}
    launch("--output_dir", "again", config="run/resolved_config.yaml")
    assert metrics("rewards/counted/mean", "again") == rewards


def test_rows_with_one_prompt_are_split_by_what_their_environment_makes_of_them(caller):
    Path("data.csv").write_text("prompt,start,id\n" + "".join(f"Go,{n % 10},{n}\n" for n in range(30)))
    run = checked(*caller, *DATA, "--environment_factory", "agents.py:Scored", "--test_split_size", 6)
    assert (len(run.test), len(set(run.test["start"]))) == (6, 2)
    assert set(run.test["start"]).isdisjoint(run.train["start"])

    Path("data.csv").write_text("prompt,secret\n" + "".join(f"Go,{n % 10}\n" for n in range(30)))
    run = checked(*caller, *DATA, "--environment_factory", "agents.py:Unnamed", "--test_split_size", 6)
    assert len(run.test) == 6
    assert set(run.test["secret"]).isdisjoint(run.train["secret"])


def test_an_evaluation_of_too_many_episodes_is_refused(caller):
    flags = (*caller, "--environment_factory", "agents.py:Scored", "--limit", 10**9, "--check")
    with pytest.raises(SystemExit, match="over the limit of 16777216 samples"):
        commands.main(["eval", "--config", "recipe.yaml", *map(str, flags)])


def test_a_rollout_function_samples_and_its_own_fields_reach_the_rewards(plain):
    launch(*plain, *DATA, "--rollout_func", "agents.py:twice", "--reward_funcs", "agents.py:high")
    assert metrics("rollout/rows") == [8, 8]
    assert min(metrics("grad_norm")) > 0
    assert (resolved("rollout_func"), resolved("environment_factory")) == ("agents.py:twice", None)


def test_with_a_rollout_function_long_prompts_pass_unless_a_policy_is_set(plain, capsys):
    Path("data.csv").write_text(f"prompt\nOne\n{'long' * 200}\n")
    for policy, rows in (("error", 2), ("drop", 1)):
        own = "--rollout_func", "agents.py:twice", "--reward_funcs", "agents.py:high"
        launch(*plain, *DATA, *own, "--overlong_prompts", policy, "--check")
        assert f"Rows to train on: {rows}." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("Scored", DATA, "this name is not known. Give a dotted path or `file.py:name`."),
        ("agents.py:Countr", DATA, "Did you mean `Counter`?"),
        ("agents.py:NoReset", DATA, "has no `reset` method"),
        ("agents.py:NeedsPort", DATA, "called with no arguments"),
        ("agents.py:Offline", DATA, "making one raised ConnectionError: no sandbox"),
        ("agents.py:Helper", DATA, "`tidy` is a tool"),
        ("agents.py:Narrow", DATA, "it needs `**kwargs`"),
        ("agents.py:Seeded", DATA, "has no column `seed`, which `reset` of"),
        ("agents.py:Seeded", (), "There is no data with a column `seed`"),
        ("agents.py:Judged", DATA, "`get_reward` takes no argument"),
        ("agents.py:Counter", DATA, "or give the environment a `get_reward` method"),
        ("agents.py:Scored", ("--max_steps", -1), "`max_steps` must be set"),
        ("agents.py:Scored", ("--test_split_size", 1), "no rows to hold out"),
        ("agents.py:Scored", ("--constraint", '{"regex": "a"}', "--generation_kwargs", "{}"), "honoured with tools"),
        ("agents.py:Scored", (*DATA, "--vllm_max_model_length", 64), "leave no room for a completion"),
        ('{"plain": "agents.py:Scored"}', DATA, "line 3: `environment` is 'scored', not one of: plain."),
        ('{"plain": "agents.py:Scored"}', (), "No data is given"),
        ('{"plain": 1, "scored": "agents.py:Scored"}', DATA, "a name is text"),
    ],
)
def test_a_mistake_in_an_environment_is_the_one_message_of_the_check(caller, name, flags, message):
    said = refusal(*caller, "--environment_factory", name, *flags, "--check")
    assert message in said
    assert said.count("error: ") == 1


def test_an_environment_needs_a_template_with_tool_calls(plain):
    assert "cannot write tool calls" in refusal(*plain, "--environment_factory", "agents.py:Scored", "--check")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("high", ("--check",), "two arguments, `prompts` and `trainer`"),
        ("awaited", ("--check",), "cannot be `async`"),
        ("Counter", ("--check",), "is a class"),
        ("twice", ("--check", "--constraint_column", "start"), "`constraint_column` does not reach a `rollout_func`"),
        ("raises", (), "agents.py, line"),
        ("texts", (), "At step 1, the rollout function `texts` returned the keys ['completions'], not a dict with"),
        ("repeats", (), "returned 8 `prompt_ids` for 4 prompts"),
    ],
)
def test_a_mistake_in_a_rollout_function_is_named(plain, name, flags, message):
    own = "--rollout_func", f"agents.py:{name}", "--reward_funcs", "agents.py:high"
    assert message in refusal(*plain, *DATA, *own, *flags)


def test_an_agent_trains_and_is_evaluated_and_its_mistakes_are_named(caller):
    flags = (*caller, *DATA, "--max_completion_length", 2, "--max_steps", 1, "--agent_func")
    launch(*flags, "agents.py:chat", "--reward_funcs", "agents.py:doubled")
    assert metrics("reward") == pytest.approx([3 * metrics("rewards/chat/mean")[0]])
    assert metrics("rollout/rows") == [8]
    assert resolved("agent_func") == "agents.py:chat"
    commands.main(["eval", "--config", "recipe.yaml", *map(str, flags), "agents.py:chat", "--limit", "1"])
    sample = json.loads(Path("run/eval-1/samples.jsonl").read_text().splitlines()[0])
    assert 2 <= sample["length"] <= 4
    assert sample["reward"] >= 10

    assert "At step 1, the agent `lost` raised KeyError" in refusal(*flags, "agents.py:lost")
    assert "`level`, which the agent `agents.py:wants` takes" in refusal(*flags, "agents.py:wants")
    assert "must be an `async def`" in refusal(*flags, "agents.py:twice")
    assert "leave out `rollout_func`" in refusal(*flags, "agents.py:chat", "--rollout_func", "agents.py:twice")


def test_the_example_for_the_openai_client_passes_the_launchers_checks(caller):
    with pytest.raises(SystemExit, match="`answer`, which the agent"):
        launch(*caller, *DATA, "--check", config=str(ROOT / "examples/openai_client.yaml"))
    launch(*caller, "--check", config=str(ROOT / "examples/openai_client.yaml"))


def test_a_row_may_ask_that_the_assistants_message_be_continued(caller):
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,", "prefix": True}]
    Path("data.jsonl").write_text(json.dumps({"prompt": chat, "start": 1}))
    run = checked(*caller, "--dataset_name", "data.jsonl", "--reward_funcs", "think_format_reward")
    assert run.train[0]["prompt"][-1] == chat[-1]
