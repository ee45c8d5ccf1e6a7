"""Sampling and training with our trainer, then training TRL's on the same completions."""

import copy
from functools import partial

import trl

from tests.helpers.models import randomise, tiny_model, tiny_tokenizer
from tests.helpers.parity import Gradients, half_flat
from tests.helpers.training import arguments, prompts
from trainers import GRPOConfig, GRPOTrainer

PLAIN_STEPS = {"optim": "sgd", "max_steps": 2, "gradient_checkpointing": True}


def train_both(folder, model=tiny_model, kinds=None, subclass=None, adapter=None, callback=None, ours=None, **settings):
    """`subclass` is a mixin, and whether it comes before our trainer."""
    kinds = kinds or [(GRPOTrainer, GRPOConfig), (trl.GRPOTrainer, trl.GRPOConfig)]
    drawn, trained = [], []
    for (base, config), own in zip(kinds, [{"decoder": "transformers"} | (ours or {}), {}], strict=True):
        if subclass:
            mixin, is_first = subclass
            theirs = type("Theirs", (mixin, base if is_first else kinds[1][0]), {})
            base = theirs if is_first or trained else type("Mine", (base, theirs), {})
        policy = model()
        policy.config.name_or_path = reference = str(folder / "reference")
        randomise(copy.deepcopy(policy), seed=1).save_pretrained(reference)
        args, gradients = arguments(folder, config, **PLAIN_STEPS | settings | own), Gradients()
        options = {"callbacks": [gradients, *([callback()] if callback else [])], "peft_config": adapter and adapter()}
        trainer = base(policy, half_flat, args, prompts(32), prompts(4), tiny_tokenizer(), **options)
        trainer.gradients = gradients.steps
        trainer._generate_single_turn = partial(replay if trained else record, drawn, trainer._generate_single_turn)
        trainer.train()
        trained.append(trainer)
    assert not drawn
    return trained


def record(drawn, generate, *args, **kwargs):
    drawn.append(generate(*args, **kwargs))
    return drawn[-1]


def replay(drawn, *_, **__):
    """As TRL's own generation answers without vLLM."""
    output = drawn.pop(0)
    return (output[0], None, None) if isinstance(output, tuple) else output
