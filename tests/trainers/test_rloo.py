"""`RLOOTrainer`, on the same hooks as `GRPOTrainer`."""

import pytest
import trl

from tests.helpers.models import gaps, tiny_model
from tests.helpers.parity import Gradients, half_flat, leave_room, with_lora, worst_error
from tests.helpers.rloo import build
from tests.helpers.training import logged
from trainers import RLOOTrainer


@pytest.mark.cpu
def test_it_trains_through_vllm_on_current_weights(tmp_path):
    found = []

    class Checked(RLOOTrainer):
        def _generate_single_turn(self, *args):
            completion_ids = super()._generate_single_turn(*args)
            completions = [draw.completion for draw in self.vllm_generation.rollout.draws]
            assert completion_ids == [completion.token_ids for completion in completions]
            found.append(gaps(self.model, completions, temperature=0.8).max())
            return completion_ids

    trainer = build(tmp_path, base=Checked, temperature=0.8)
    with trainer.sampler:
        trainer.train()
        assert "eval_reward" in trainer.evaluate()
        assert trainer.sampler.stats.decoder == "engine"
    assert logged(trainer, "rollout/unique_prompts") == [2, 2, 2]
    assert min(logged(trainer, "grad_norm")) > 0
    assert len(found) == 5
    assert max(found) < 1e-3
    assert 0 < max(logged(trainer, "rollout/logprob_gap")) < 1e-4


@pytest.mark.parametrize(
    "settings", [{}, {"beta": 0.1, "normalize_advantages": True, "num_iterations": 2}], ids=["plain", "kl"]
)
def test_the_update_matches_trls(tmp_path, settings):
    drawn = []

    class Recording(RLOOTrainer):
        def _generate_single_turn(self, *args):
            drawn.append(super()._generate_single_turn(*args))
            return drawn[-1]

    class Replaying(trl.RLOOTrainer):
        def _generate_single_turn(self, *args):
            return drawn.pop(0)

    def train(**own):
        shared = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 2, "gradient_accumulation_steps": 2}
        trainer = build(tmp_path, with_lora(tiny_model()), half_flat, **shared, **settings, **own)
        trainer.add_callback(gradients := Gradients())
        if isinstance(trainer, RLOOTrainer):
            leave_room(trainer, 36, 0)  # so that a micro-batch takes several passes
        trainer.train()
        return trainer, gradients.steps

    ours, gradients = train(base=Recording, decoder="transformers")
    _, expected = train(base=Replaying, kind=trl.RLOOConfig)
    assert worst_error(gradients, expected) < 1e-4
    assert min(logged(ours, "step/prompt_tokens_saved")) > 0.3
    assert (max(logged(ours, "step/rows_skipped")) > 0) == (not settings)
