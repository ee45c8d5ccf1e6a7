"""A task that needs no download: repeat the prompt. The model is first taught it by a careless teacher."""

import random
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.common.workloads import WORDS

LENGTH = 32  # words
_TOKENS = [*WORDS, ":", "<end>", "<pad>"]
_SHAPE = {
    "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 512,
}  # fmt: skip


def write_model(folder: str, steps: int = 300, repeats: int = 1, slips: float = 0.5) -> None:
    """The teacher copies what came last, `repeats` times over. `slips` is the share of its words that are random."""
    mark, end, pad = range(len(WORDS), len(_TOKENS))
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model("qwen3", **_SHAPE, vocab_size=64, eos_token_id=end, pad_token_id=pad)
        model = AutoModelForCausalLM.from_config(config)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(steps):
            words, *noise = torch.randint(len(WORDS), (1 + repeats, 32, LENGTH))
            parts = [words]
            for wrong in noise:
                parts += [torch.full((32, 1), mark), torch.where(torch.rand(words.shape) < slips, wrong, parts[-1])]
            ids = torch.cat([*parts, torch.full((32, 1), end)], 1)
            optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 20, 1, 4 * (1 - step / steps))
            model(ids, labels=ids.masked_fill(torch.arange(ids.size(1)) <= LENGTH, -100)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
    write_tokenizer(_TOKENS, folder)


def write_tokenizer(words: list[str], folder: str) -> None:
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>").save_pretrained(folder)


def prompts() -> Dataset:
    rng = random.Random(0)
    return Dataset.from_list([{"prompt": " ".join([*rng.choices(WORDS, k=LENGTH), ":"])} for _ in range(4096)])


def share_copied(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    pairs = zip(prompts, completions, strict=True)
    return [sum(map(str.__eq__, prompt.split()[:LENGTH], text.split())) / LENGTH for prompt, text in pairs]
