"""A small, deep model with a real model's kind of uncertainty, trained in about a minute on Python source."""

import random
import sysconfig
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPE = {
    "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 24,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True,
}  # fmt: skip
_HELD_OUT_FILES, _CHARACTERS_A_TOKEN, _ROWS = 1000, 3.5, 32
_LEAST_BYTES, _MOST_BYTES = 4_000, 100_000  # of a file. Larger ones are mostly generated tables.


def write_model(folder: Path, tokenizer_name: str, tokens: int, length: int) -> None:
    tokenizer, device = AutoTokenizer.from_pretrained(tokenizer_name), "cuda" if torch.cuda.is_available() else "cpu"
    files, texts, room = iter(_files()[_HELD_OUT_FILES:]), list[str](), tokens * _CHARACTERS_A_TOKEN
    while room > 0 and (file := next(files, None)):
        texts.append(file.read_text(errors="replace"))
        room -= len(texts[-1])
    ids = torch.tensor(list(chain(*tokenizer(texts, verbose=False)["input_ids"])), device=device)
    batches = ids.unfold(0, length, length)

    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model("qwen3", **SHAPE, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
        model = AutoModelForCausalLM.from_config(config)
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if not any(weight is one for one in matrices)]
    optimizers = {torch.optim.Muon(matrices): 1e-2, torch.optim.AdamW(others, fused=True): 3e-3}

    def loss_of(states: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model.lm_head(states[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())

    if device == "cuda":
        loss_of = torch.compile(loss_of)
        for layer in model.model.layers:
            layer.compile()
    steps = max(1, tokens // (_ROWS * length))
    for step in range(steps):
        rows = batches[torch.randint(len(batches), (_ROWS,))]
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(model.model(rows, use_cache=False).last_hidden_state, rows)
        loss.backward()
        for optimizer, rate in optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1, 2 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
    print(f"The model has a loss of {loss.item():.2f} after {steps * rows.numel():,} tokens.", flush=True)
    torch.compiler.reset()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def held_out_prompts(tokenizer: Any, tokens: int) -> Iterator[str]:
    """Yields passages from files that the model was not trained on, without end."""
    rng, files = random.Random(0), _files()[:_HELD_OUT_FILES]
    while True:
        text = rng.choice(files).read_text(errors="replace")
        passage = text[rng.randrange(len(text) // 2) :][: 16 * tokens]
        yield tokenizer.decode(tokenizer(passage, verbose=False)["input_ids"][:tokens])


def _files() -> list[Path]:
    found = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    files = [file for file in found if _LEAST_BYTES <= file.stat().st_size <= _MOST_BYTES]
    random.Random(0).shuffle(files)
    return files
