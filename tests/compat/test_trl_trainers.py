"""What `trainers` assumes about TRL's private names, checked on TRL's own trainers."""

import inspect

import pytest
import torch
import trl
from triton.runtime.autotuner import Autotuner

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.parity import half_flat, scripted
from tests.helpers.training import arguments, build_trainer, prompts
from trainers.checkpoints.hooks import Resuming
from trainers.compat import kernels as trl_kernels
from trainers.compat.configs import is_distillation, is_grpo, with_groups
from trainers.compat.loss import describe_loss
from trainers.compat.overrides import SCORER
from trainers.compat.phases import Generated
from trainers.compat.rewards import flat_rows
from trainers.setup.settings import RATIO_FIELDS
from trainers.trainer import Trainer


def test_distillation_makes_batches_as_we_say(tmp_path):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_completion_length": 2}
    args = trl.DistillationConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **sizes)
    trainer = trl.DistillationTrainer(tiny_model().train(), tiny_model(), args, prompts(), None, tiny_tokenizer())
    batch, grouped = next(iter(trainer.get_train_dataloader())), with_groups(args)
    trainer._prepare_inputs(batch)
    assert (
        len(batch) == len({row["prompt"] for row in batch}) * grouped.num_generations == grouped.generation_batch_size
    )
    assert len(trainer._buffered_inputs) == grouped.steps_per_generation
    assert (is_distillation(args), is_distillation(arguments(tmp_path))) == (True, False)


def test_every_hook_that_we_override_is_trls_and_no_other_method_shadows_one():
    kinds = trl.GRPOTrainer, trl.RLOOTrainer, trl.DistillationTrainer
    for owner in (Trainer, Resuming):
        source = inspect.getsource(owner)
        for name in (name for name, value in vars(owner).items() if inspect.isfunction(value)):
            assert any(hasattr(kind, name) for kind in kinds) == (f"super().{name}" in source), name


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, trl.RLOOTrainer])
def test_the_arguments_of_the_scoring_call(kind):
    scorer = list(inspect.signature(getattr(kind, SCORER)).parameters)
    assert scorer[:6] == ["self", "model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"]


def test_the_places_in_what_generate_returns(tmp_path):
    trainer = build_trainer(tmp_path, stock=True, trainer_options={"rollout_func": scripted(tools=True)})
    expected = scripted(tools=True)(["ab", "c"], trainer)
    generated = Generated(*trainer._generate(["ab", "c"]))
    assert generated.tool_mask == expected.pop("env_mask")
    assert {name: getattr(generated, name) for name in expected} == expected
    assert (generated.sampling_mask, generated.extra_fields, generated.images) == (None, {}, None)
    assert "logprobs, sampling_mask, extra_fields, images" in " ".join(inspect.getsource(trainer._generate).split())


@pytest.mark.parametrize(("kind", "config"), [(trl.GRPOTrainer, trl.GRPOConfig), (trl.RLOOTrainer, trl.RLOOConfig)])
def test_the_log_gives_the_flat_rows_and_micro_batches_keep_their_identity(tmp_path, kind, config):
    args = arguments(tmp_path, config, beta=0.0)
    trainer = kind(tiny_model().train(), half_flat, args, prompts(), None, tiny_tokenizer())
    assert trainer._prepare_inputs([{"prompt": "ab"}] * 4 + [{"prompt": "abc"}] * 4) is trainer._buffered_inputs[0]
    assert torch.equal(flat_rows(trainer, 8), torch.arange(8) < 4)
    assert is_grpo(args) == (kind is trl.GRPOTrainer)
    assert describe_loss(trainer).limited_by is None


def test_the_private_flags_and_fields_that_we_read(tmp_path):
    assert not describe_loss(build_trainer(tmp_path, stock=True, entropy_coef=0.1)).is_separable
    assert set(RATIO_FIELDS) == {name for name in vars(arguments(tmp_path)) if name.startswith("vllm_importance")}


def test_each_kernel_of_the_scan_has_one_launch_setting_inside_our_calls_and_all_of_them_after():
    """`test_update_delta_net.py` checks what they compute."""
    indices, sizes, sources = trl_kernels.tree_indices(torch.tensor([0, 2, 67, 68]), torch.tensor([-1, 0, 0]), 4)
    assert sources[-1].tolist() == [67, 1, 0, -1]
    with trl_kernels._tree_kernels(indices, sizes) as (kernels, tree, chunks):
        found = [(name, one) for name, kernel in vars(kernels).items() for one in (kernel, getattr(kernel, "fn", None))]
        tuners = {name: one for name, one in found if isinstance(one, Autotuner)}
        unused = {"chunk_bwd_kernel_dqkwg", "l2norm_fwd_kernel", "l2norm_bwd_kernel"}
        assert {name for name, tuner in tuners.items() if len(tuner.configs) > 1} == unused
    assert all(len(tuner.configs) > 1 for tuner in tuners.values())
    assert [level.tolist() for level in tree["tree_levels"]] == [[0], [1, 2]]
    assert chunks["chunk_indices"].tolist() == [[0, 0], [1, 0], [1, 1], [2, 0]]
    assert all(one.data_ptr() % 16 == 0 for one in (*tree.pop("tree_levels"), *tree.values()))


def test_each_kernel_of_the_scan_gets_the_warps_that_it_was_tested_with():
    indices, sizes, _ = trl_kernels.tree_indices(torch.tensor([0, 2]), torch.tensor([-1]), 4)
    with trl_kernels._tree_kernels(indices, sizes) as (kernels, _, _):
        for name, warps in trl_kernels._TREE_WARPS.items():
            tuner = kernel if hasattr(kernel := getattr(kernels, name), "configs") else kernel.fn
            assert [setting.num_warps for setting in tuner.configs] == [warps], name


@pytest.mark.parametrize(
    "setting", [{"unpadded_vocab_size": 250}, {"logits_mup_width_multiplier": 2.0}, {"logit_scale": 0.5}], ids=str
)
def test_our_output_layer_reads_the_config_as_trls_does(tmp_path, setting):
    trainer = build_trainer(tmp_path, tiny_model(**setting), use_vllm=False, share_prompts=False)
    ids = torch.tensor([[5, 6, 7, 8]])
    scored = trainer.model, ids, torch.ones_like(ids), 2
    expected = trl.GRPOTrainer._get_per_token_logps_and_entropies(trainer, *scored, compute_entropy=True)
    anything = torch.full((1, 2, 1), -1)  # with a mask, our own output layer scores
    found = trainer._get_per_token_logps_and_entropies(*scored, compute_entropy=True, sampling_mask=anything)
    torch.testing.assert_close(found[:2], expected[:2])
