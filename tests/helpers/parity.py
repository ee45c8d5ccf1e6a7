"""Training on the same completions with our trainer and with TRL's, and comparing each step's gradients."""

import copy
import random

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from rollout.model.policy import Policy
from rollout.model.structure import changes_no_value
from tests.helpers.models import EOS, random_prompt, random_text, randomise, tiny_model
from tests.helpers.training import build_trainer, logged, low_ids
from trainers.packed.budget import Load

_SETTINGS = {
    "max_steps": 2, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "gradient_accumulation_steps": 2,
    "pad_to_multiple_of": 4,  # TRL's 128 would take most of these tests' time
}  # fmt: skip
_AS_WITHOUT_VLLM = {"decoder": "transformers"}


def scripted(tools=False, longest=8):
    """A `rollout_func` whose ragged completions depend only on the prompt, the row and the step."""

    def rollout(prompts, trainer):
        rng = random.Random(f"{prompts},{trainer.state.global_step},{trainer.args.process_index}")
        completions = [random_prompt(rng.randint(1, longest), rng.random()) for _ in prompts]
        completions = [[*ids[:-1], EOS] if rng.random() < 0.6 else ids for ids in completions]
        output = {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": completions,
            "logprobs": [[-6.0] * len(ids) for ids in completions],
        }
        masks = [[int(at == 0 or rng.random() < 0.7) for at in range(len(ids))] for ids in completions]
        return output | ({"env_mask": masks} if tools else {})

    return rollout


def half_flat(prompts, completion_ids, **_):
    """Equal rewards for prompts of even length."""
    return [0.25 if len(p) % 2 == 0 else reward for p, reward in zip(prompts, low_ids(completion_ids), strict=True)]


def with_lora(model, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear"} | options
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options))


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        grads = {name.replace("._checkpoint_wrapped_module", ""): p.grad for name, p in trained}
        self.steps.append({name: getattr(g, "full_tensor", g.clone)().float() for name, g in grads.items()})


def in_training(watch):
    """A forward pre-hook that gives `watch` its module, but not while the packed pass is compared with the model's."""
    return changes_no_value(lambda module, _: watch(module) if module.training else None)


def watch_passes(model, tokens, unpadded):
    """A packed pass has no padding, so the backbone gets no mask."""

    def note(_, ids):
        if model.training:  # and not in the comparison of the two passes
            tokens.append(ids[0].shape)
            unpadded.append(not in_backbone)

    in_backbone, backbone = [], Policy(model).base.get_decoder()
    backbone.register_forward_pre_hook(
        changes_no_value(lambda _, __, given: in_backbone.extend(given.keys() & {"attention_mask"})), with_kwargs=True
    )
    backbone.register_forward_hook(changes_no_value(lambda *_: in_backbone.clear()))
    model.get_input_embeddings().register_forward_pre_hook(changes_no_value(note))


def leave_room(trainer, tokens, level):
    """For a pass of so many tokens that recomputes so many layers. The process's own size is too unsteady to budget."""
    budget = trainer._update.budget
    budget.size = budget._peak(Load(tokens, 2 * tokens), level)
    if level <= budget.layers + 1:  # a pass that is too large then only recomputes all
        budget._levels = [one for one in budget._levels if one <= budget.layers + 1]


def run(folder, model=tiny_model, stock=False, rollout=None, trainer_options=None, prepare=None, room=None, **settings):
    """A trainer that has trained, with `.gradients` for each step and `.tokens` for each pass through the policy."""
    settings = _SETTINGS | ({} if stock else _AS_WITHOUT_VLLM) | settings
    model, gradients = model(), Gradients()
    if settings.get("beta") and not hasattr(model, "peft_config"):  # TRL loads the reference from the model's path
        model.config.name_or_path = reference = f"{folder}/reference"
        randomise(copy.deepcopy(model), seed=1).bfloat16().save_pretrained(reference)  # on rank 0 alone
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    options = {"rollout_func": rollout or scripted(), "callbacks": [gradients]} | (trainer_options or {})
    trainer = build_trainer(folder, model, stock=stock, trainer_options=options, **settings)
    trainer.gradients, trainer.tokens, trainer.unpadded = gradients.steps, [], []
    watch_passes(model, trainer.tokens, trainer.unpadded)
    if room and not stock:
        leave_room(trainer, *room)
    if prepare:
        prepare(trainer)
    trainer.train()
    return trainer


def worst_error(ours, stock):
    """The largest relative error of any gradient in any step."""
    assert len(ours) == len(stock) > 0
    assert all(a.keys() == b.keys() for a, b in zip(ours, stock, strict=True))
    errors = [(a[name] - b[name]).norm() / b[name].norm() for a, b in zip(ours, stock, strict=True) for name in b]
    return torch.stack(errors).max().item()


def assert_same_training(ours, stock):
    assert worst_error(ours.gradients, stock.gradients) < 1e-4
    # The advantages of a group sum to zero, so a loss may be rounding alone.
    torch.testing.assert_close(logged(ours, "loss"), logged(stock, "loss"), rtol=1e-4, atol=1e-6)


def compare(folder, **settings):
    ours, stock = run(folder, **settings), run(folder, stock=True, **settings)
    assert_same_training(ours, stock)
    return ours, stock


def is_packed(trainer):
    return set(trainer.unpadded) == {True} and all(rows == 1 for rows, _ in trainer.tokens)


def largest_pass(trainer):
    return max(shape.numel() for shape in trainer.tokens)


LONG_PROMPTS = {"train_dataset": Dataset.from_dict({"prompt": [random_text(n) for n in (40, 51, 62, 63)]})}


LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


MOE = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def by_row(prompts, **_):
    return [float(row % 4) ** 2 for row in range(len(prompts))]
