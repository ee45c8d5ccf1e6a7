"""Tool turns with a model too small to write a tool call: the tokenizer reads one into its completions."""

from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template, qwen3_template

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.training import build_trainer


def calling_tokenizer(calls):
    """`calls` takes a turn's ids and the text before it, and gives each call's name and arguments."""

    class Tokenizer(type(tiny_tokenizer())):
        def parse_response(self, ids, *_, prefix=(), **__):
            functions = [{"name": name, "arguments": given} for name, given in calls(ids, self.decode(prefix))]
            found = [{"type": "function", "function": function} for function in functions]
            return {"role": "assistant", "content": ""} | ({"tool_calls": found} if found else {})

    tokenizer = tiny_tokenizer()
    tokenizer.__class__, tokenizer.chat_template = Tokenizer, qwen3_chat_template
    tokenizer.response_template = qwen3_template | {"start_anchor": "<nowhere>"}  # so it is given the whole history
    Tokenizer.__name__ = Tokenizer.__base__.__name__  # the name that vLLM will load it by
    return tokenizer


class ToolUser:
    def __init__(self, turns):
        self.turns, self.calls, self.syncs, self.limits = turns, 0, 0, []

    def trainer(self, folder, environment=False, shape=None, **settings):
        user = self

        def ping() -> str:
            """Answer a call."""
            user.calls += 1
            return "pong"

        class Table:
            def reset(self, **_):
                return None

            def ping(self) -> str:
                """Answer a call."""
                return ping()

        def calls(ids, history):
            return [("ping", {})] * (history.count("pong") < user.turns and ids[0] % 4 > 0)

        tokenizer = calling_tokenizer(calls)
        model = tiny_model(**shape or {"max_position_embeddings": 2048})
        model.generation_config.eos_token_id = list(range(2, 60))  # so that turns are short
        data = Dataset.from_list([{"prompt": [{"role": "user", "content": str(row)}]} for row in range(16)])
        options = {"processing_class": tokenizer, "train_dataset": data}
        options |= {"environment_factory": Table} if environment else {"tools": [ping]}
        trainer = build_trainer(folder, model, trainer_options=options, max_completion_length=300, **settings)

        backend, encoder = trainer.sampler._core.backend, trainer.sampler._core.encoder
        load_weights, encode_rows = backend.load_weights, encoder.encode_rows

        def counted_load(version):
            user.syncs += 1
            load_weights(version)

        def noted(rows, sampling):
            user.limits += [(len(row.content), row.max_tokens) for row in rows]
            return encode_rows(rows, sampling)

        backend.load_weights, encoder.encode_rows = counted_load, noted
        return trainer
