"""Judging what two ranks have left behind. The imports that take long wait until the ranks have been launched."""

import tempfile
from functools import cache
from unittest import mock

import torch

from tests.ranks.launch import CARDS


def assert_passed(check, result):
    if "a_rank_is_killed" in check:
        assert all(result.codes), result.log
        assert "Volley is stopping rank 0, because rank 1 was killed" in result.log, result.log
        return
    assert result.passed, result.log
    if (file := result.folder / "step.pt").exists():
        assert_same_as_one_rank(**torch.load(file))


def assert_same_as_one_rank(gradients, completions, lora):
    """In bf16, the limit is set by how far TRL's own rounding takes it from its result in float32."""
    from tests.helpers.parity import worst_error

    exact = on_one_rank(lora, bf16=False)
    error = worst_error([gradients], exact["gradients"])
    limit = 2 * worst_error(on_one_rank(lora, bf16=True)["gradients"], exact["gradients"]) if CARDS else 1e-4
    print(f"the worst gradient is {error:.2g} from one rank's, and may be {limit:.2g}")
    assert error < limit < 0.4
    assert completions == exact["completions"]


@cache
def on_one_rank(lora, bf16):
    """Stock TRL's step on the whole batch."""
    from tests.helpers.parity import half_flat, run
    from tests.ranks.training import SCRIPTED, SCRIPTED_ROWS, policy, scripted_options

    def model():
        model = policy(lora)
        for weight in model.parameters() if bf16 else ():
            weight.data = weight.data.bfloat16()
        return model

    settings = SCRIPTED | {"per_device_train_batch_size": SCRIPTED_ROWS // 4, "use_cpu": not CARDS, "bf16": bf16}
    one_card = mock.patch.object(torch.cuda, "device_count", return_value=min(CARDS, 1))  # or each gets a batch
    with tempfile.TemporaryDirectory() as folder, one_card:
        trainer = run(folder, model, stock=True, reward=half_flat, trainer_options=scripted_options(), **settings)
    gradients = [{name: gradient.cpu() for name, gradient in step.items()} for step in trainer.gradients]
    return {"gradients": gradients, "completions": list(trainer._logs["completion"])}
