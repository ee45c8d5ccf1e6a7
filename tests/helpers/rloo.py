"""Small RLOO trainers."""

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.training import arguments, low_ids, prompts
from trainers import RLOOConfig, RLOOTrainer


def build(folder, model=None, reward=low_ids, base=RLOOTrainer, kind=RLOOConfig, **settings):
    args = arguments(folder, kind, **{"beta": 0.0, "pad_to_multiple_of": 4} | settings)
    return base(model or tiny_model(), reward, args, prompts(), prompts(4), tiny_tokenizer())
