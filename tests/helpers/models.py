"""Tiny real models, and the plain computation that everything is compared with."""

import random
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
PAD, BOS, EOS, END_OF_TURN = range(4)
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ mark | default(':') }}{% endif %}"
)
SETTINGS = {
    "vocab_size": 260, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512,
    "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "tie_word_embeddings": True,
}  # fmt: skip


def tiny_tokenizer():
    """One token for each byte. It adds BOS to plain text, and its chat template writes one too."""
    special = ["<pad>", "<s>", "</s>", "<end>"]
    vocab = {token: at for at, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tiny_model(family="llama", seed=0, dtype=torch.float32, device="cpu", **overrides):
    """Its weights are large enough that attention is sharp and every part of the model shows in the logits."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SETTINGS | overrides), dtype=dtype)
    return randomise(model, seed).eval()


@torch.no_grad()
def randomise(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.copy_(0.2 * noise + ("norm" in name))
        else:
            gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "embed", "lm_head")) else 1
            parameter.copy_(noise * gain * parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma 4's
            buffer.copy_(0.5 + torch.rand(1, generator=generator))
    return model


def random_prompt(length, seed=0, vocab=260):
    rng = random.Random(f"{seed},{length}")
    return [rng.randrange(4, vocab) for _ in range(length)]


def random_text(length, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_letters, k=length))


@torch.no_grad()
def completion_logits(model, prompt, tokens):
    """From one plain forward pass: the logits that each completion token was drawn from."""
    ids = torch.tensor([list(prompt) + list(tokens[:-1])], device=next(model.parameters()).device)
    return model(input_ids=ids, logits_to_keep=len(tokens)).logits[0].float().cpu()


def policy_logprobs(model, prompt, tokens, temperature=1.0, support=None):
    logits = completion_logits(model, prompt, tokens) / temperature
    for at, allowed in enumerate(support or []):
        logits[at] = torch.full_like(logits[at], -torch.inf).index_copy(0, torch.tensor(allowed), logits[at, allowed])
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def gaps(model, completions, temperature=1.0):
    """How far each sampled logprob is from the policy's own."""
    return torch.cat([
        policy_logprobs(model, c.prompt_token_ids, c.token_ids, temperature, c.support) - torch.tensor(c.logprobs)
        for c in completions
    ]).abs()  # fmt: skip
