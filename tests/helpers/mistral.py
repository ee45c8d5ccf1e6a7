"""A tiny model in a folder as Mistral ships them, with `tekken.json` beside the files of Transformers."""

import json
from importlib.resources import files

from transformers import AutoTokenizer

from tests.helpers.models import tiny_model

TEMPLATE = "<s>{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"


def save_tekken_model(folder):
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    size = tekken["config"]["default_num_special_tokens"] + 280
    tekken["vocab"] = tekken["vocab"][:280]
    tekken["config"] |= {"num_vocab_tokens": 280, "default_vocab_size": size}
    tiny_model("mistral", vocab_size=size, pad_token_id=11).save_pretrained(folder)
    (folder / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = AutoTokenizer.from_pretrained(folder, mistral_format=False)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)
