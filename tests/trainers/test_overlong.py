import pytest
import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from tests.helpers.models import random_text, tiny_model, tiny_tokenizer
from tests.helpers.training import arguments, logged, low_ids
from trainers import GRPOTrainer


def rows(*lengths):
    """Prompts of so many tokens, BOS included."""
    return Dataset.from_list([{"prompt": random_text(n - 1, n), "tokens": n} for n in lengths])


def build(folder, train, evaluation=None, reward=low_ids, **settings):
    settings = {"decoder": "transformers", "vllm_max_model_length": 32, "max_steps": 2} | settings
    return GRPOTrainer(tiny_model(), reward, arguments(folder, **settings), train, evaluation, tiny_tokenizer())


def test_the_error_names_each_row_that_leaves_no_room(tmp_path):
    with pytest.raises(ValueError, match=r"training data, 2 of 4 .*: row 2 \(32 tokens\), row 3 \(33 tokens\)\. Set"):
        build(tmp_path, rows(5, 31, 32, 33))


def test_evaluation_data_is_checked_before_step_one(tmp_path):
    with pytest.raises(ValueError, match=r"evaluation data 'hard', 1 of 2 .* row 1 \(40 tokens\)"):
        build(tmp_path, rows(5, 6), {"easy": rows(5, 6), "hard": rows(5, 40)})
    with pytest.raises(ValueError, match=r"evaluation data, 1 of 2"):
        build(tmp_path, rows(5, 6)).evaluate(rows(5, 40))


@pytest.mark.parametrize("form", ["table", "stream", "transform"])
@pytest.mark.parametrize(
    ("policy", "expected"), [("drop", {5: 5, 31: 31}), ("truncate", {5: 5, 31: 31, 32: 24, 33: 24})]
)
def test_training_sees_only_prompts_that_fit(tmp_path, form, policy, expected):
    data, seen = rows(5, 31, 32, 33), {}
    if form == "stream":
        data = data.to_iterable_dataset()
    if form == "transform":
        data = data.rename_column("prompt", "text").with_transform(lambda batch: {**batch, "prompt": batch["text"]})

    def reward(prompts, tokens, completion_ids, **_):
        seen.update(zip(tokens, prompts, strict=True))
        return low_ids(completion_ids)

    trainer = build(tmp_path, data, reward=reward, overlong_prompts=policy)
    trainer.train()
    assert len(logged(trainer, "reward")) == 2
    assert seen == {n: random_text(n - 1, n)[1 - kept :] for n, kept in expected.items()}


def test_a_stream_fails_with_the_start_of_the_prompt(tmp_path):
    trainer = build(tmp_path, rows(5, 6, 40).to_iterable_dataset())
    with pytest.raises(ValueError, match=f"40 tokens .* starts '{random_text(39, 40)}'"):
        trainer.train()


def test_truncation_keeps_the_template_and_the_short_messages(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "x" * 200 + " Why?"}]
    data = Dataset.from_list([{"prompt": chat}] * 2)
    cut = build(tmp_path, data, overlong_prompts="truncate", vllm_max_model_length=64).train_dataset[0]["prompt"]
    assert cut[0] == chat[0]
    assert cut[1]["content"].endswith("x Why?")
    assert len(tiny_tokenizer().apply_chat_template(cut, add_generation_prompt=True)["input_ids"]) == 64 - 8
    with pytest.raises(ValueError, match="row 0: the prompt cannot be cut to 16 tokens"):
        build(tmp_path, data, overlong_prompts="truncate", vllm_max_model_length=24)


def test_dropping_every_row_is_refused(tmp_path):
    with pytest.raises(ValueError, match="would leave nothing"):
        build(tmp_path, rows(40, 50), overlong_prompts="drop")


def test_without_a_sampler_the_limit_is_the_models(tmp_path):
    args = arguments(tmp_path, trl.GRPOConfig, cache_implementation="static")
    with pytest.raises(ValueError, match=r"context of 512 tokens: row 1 \(512 tokens\)"):
        GRPOTrainer(tiny_model(), low_ids, args, rows(511, 512), None, tiny_tokenizer())


def test_an_unknown_policy_is_refused(tmp_path):
    with pytest.raises(ValueError, match="one of error, drop, truncate, not 'skip'"):
        arguments(tmp_path, overlong_prompts="skip")


def test_a_prompt_that_begins_with_bos_gets_no_second_one(tmp_path):
    data = Dataset.from_list([{"prompt": "<s>" + random_text(n - 1)} for n in (31, 31, 32)])
    with pytest.raises(ValueError, match=r"1 of 3 .*: row 2 \(32 tokens\)\."):
        build(tmp_path, data)


def test_a_stream_reports_how_many_prompts_were_dropped(tmp_path, caplog):
    train, held_out = rows(5, 40, 41, 6, 42, 7, 8).to_iterable_dataset(), rows(5, 6, 50).to_iterable_dataset()
    trainer = build(tmp_path, train, held_out, overlong_prompts="drop", shuffle_dataset=False)
    trainer.train()
    trainer.evaluate()
    assert "training data, 3 of the 7 prompts that were read left no room" in caplog.text
    assert "evaluation data, 1 of the 3 prompts that were read left no room" in caplog.text


def environment(tool_name):
    """Its one tool takes about 500 tokens to describe."""

    def tool(self) -> str:
        return "done"

    tool.__name__, tool.__doc__ = tool_name, "Does a thing. " * 26
    return type(tool_name, (), {"reset": lambda self, **_: None, tool_name: tool})


@pytest.mark.parametrize("streamed", [False, True], ids=["table", "stream"])
def test_each_row_is_measured_with_the_tools_of_its_own_environment(tmp_path, streamed):
    tokenizer, factories = tiny_tokenizer(), {name: environment(name) for name in ("dig", "fly")}
    tokenizer.chat_template = qwen3_chat_template

    def train(letters):
        chat = [{"role": "user", "content": "x" * letters}]
        data = Dataset.from_list([{"prompt": chat, "environment": name} for name in factories])
        args = arguments(tmp_path, decoder="transformers", max_steps=1, max_completion_length=2, num_generations=2,
                         per_device_train_batch_size=4)  # fmt: skip
        model = tiny_model(max_position_embeddings=2048, num_hidden_layers=1)
        data = data.to_iterable_dataset() if streamed else data
        trainer = GRPOTrainer(model, low_ids, args, data, None, tokenizer, environment_factory=factories)
        trainer.train()
        return logged(trainer, "rollout/prompt_tokens")[0] / 4

    length = train(900)
    assert 2048 - 364 < length < 2048  # so the other environment's tool would not have fitted
    with pytest.raises(ValueError, match=r"2048 tokens"):
        train(900 + 2048 - int(length))
