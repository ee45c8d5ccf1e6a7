"""Prompts with images in the packed update, against stock TRL."""

from functools import partial
from itertools import chain

import pytest
import torch
import trl
from datasets import Dataset
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from rollout.memory.sizes import bytes_of
from rollout.model.policy import Policy
from rollout.model.structure import changes_no_value
from tests.helpers.families import family_model
from tests.helpers.images import picture, processor, rollout, with_images
from tests.helpers.parity import assert_same_training, by_row, compare, is_packed, run, with_lora, worst_error
from tests.helpers.peaks import peak_bytes
from tests.helpers.training import arguments, build_trainer, logged
from trainers import GRPOTrainer
from trainers.generation.dynamic_sampling import DynamicSampling
from trainers.packed.budget import Load, PassMemory, Savings
from trainers.packed.encoder_size import count_patches
from trainers.setup.memory import measure_lengths, pass_settings


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("qwen2_5_vl", False, {"room": (60, 1)}),
        ("qwen3_vl", False, {"num_iterations": 2, "mask_truncated_completions": True}),
        ("qwen3_vl", True, {"beta": 0.1, "loss_type": "bnpo"}),
        ("qwen3_5", False, {}),
    ],
)
def test_a_groups_images_are_encoded_once_and_never_shared_with_other_images(tmp_path, family, lora, settings):
    def model():
        built = family_model(family).requires_grad_()
        return with_lora(built) if lora else built

    def count_patches(trainer):
        patches.append(own := [])
        encoder = next(module for name, module in trainer.model.named_modules() if name.endswith("visual"))
        encoder.register_forward_hook(
            changes_no_value(lambda _, inputs, __: own.append(len(inputs[0]) * torch.is_grad_enabled()))
        )

    options, patches = with_images(), []
    settings |= {"trainer_options": options, "rollout": rollout, "reward": by_row, "gradient_checkpointing": True}
    ours, _ = compare(tmp_path, model=model, prepare=count_patches, **settings)
    assert is_packed(ours)
    assert min(logged(ours, "step/prompt_tokens_saved")) > 0.3
    assert sum(patches[0]) <= sum(patches[1]) / (4 if family == "qwen3_5" else 1.5)


@pytest.mark.parametrize("but", [(), (1, 2)])
@pytest.mark.parametrize(
    "settings", [{"entropy_coef": 0.1}, {"top_entropy_quantile": 0.5}, {"share_prompts": False}], ids=str
)
def test_a_micro_batch_that_stays_whole_keeps_its_images(tmp_path, settings, but):
    shown = {"model": partial(family_model, "qwen3_vl"), "trainer_options": with_images(but), "rollout": rollout}
    train = partial(run, tmp_path, reward=by_row, max_steps=1, **shown)
    trls = {name: value for name, value in settings.items() if name != "share_prompts"}
    assert_same_training(train(**settings), train(stock=True, **trls))


@pytest.mark.parametrize("groups", [2, 4])  # with 4, each epoch has the same one batch
def test_a_batch_is_decoded_once_and_each_row_may_draw_on_its_own_image(tmp_path, monkeypatch, groups):
    def train(stock):
        seen, opened = [], []

        def reward(images, **columns):
            for image in chain(*images):
                seen.append((image.format, image.tobytes()))
                image.paste(0, (0, 0, 4, 4))
            return by_row(**columns)

        def count_from_here(_):
            monkeypatch.setattr(Image, "open", lambda *args: opened.append(args) or real(*args))

        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": groups, "max_steps": 2}
        settings |= {"trainer_options": with_images(), "rollout": rollout, "reward": reward, "shuffle_dataset": False}
        run(tmp_path, lambda: family_model("qwen3_vl").requires_grad_(), stock, prepare=count_from_here, **settings)
        monkeypatch.undo()
        return seen, len(opened)

    real = Image.open
    (ours, our_count), (stock, stock_count) = train(False), train(True)
    assert ours == stock
    assert stock_count == 4 * groups * our_count > 0


def test_a_subclass_may_change_the_data_as_it_makes_its_loader(tmp_path):
    class Marking(trl.GRPOTrainer):
        def get_train_dataloader(self):
            self.train_dataset = self.train_dataset.with_transform(lambda rows: rows | {"mark": rows["prompt"]})
            return super().get_train_dataloader()

    class Fast(GRPOTrainer, Marking): ...

    trainer = Fast(family_model("qwen3_vl"), by_row, arguments(tmp_path, use_vllm=False), **with_images())
    assert "mark" in next(iter(trainer.get_train_dataloader()))[0]
    assert "mark" in trainer.train_dataset[0]


def test_each_row_of_an_extra_round_has_its_own_image(tmp_path):
    rows = DynamicSampling(arguments(tmp_path))._fresh_rows(with_images()["train_dataset"], ["images"], 8)
    assert len({id(row["images"][0]) for row in rows}) == 8


def test_the_memory_plan_counts_the_pixels_that_a_batch_holds(tmp_path):
    settings = {"per_device_train_batch_size": 16, "shuffle_dataset": False, "max_steps": 1, "decoder": "transformers"}
    options = with_images() | {"rollout_func": rollout}
    trainer = build_trainer(tmp_path, family_model("qwen3_vl").requires_grad_(), trainer_options=options, **settings)
    planned = trainer._training_needs().images
    trainer.train()
    (batch,) = trainer._buffered_inputs
    unpacked = trainer._get_image_inputs(batch["images"], batch["prompt_ids"])
    assert planned == bytes_of([unpacked["pixel_values"], unpacked["image_grid_thw"]])


def test_a_micro_batch_may_have_no_image_where_others_do(tmp_path):
    """Stock TRL fails there. So the reference has all rows in one micro-batch."""

    def train(rows, **settings):
        settings |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 16 // rows, "max_steps": 1}
        settings |= {"trainer_options": with_images(but=(1, 2, 3)), "rollout": rollout, "reward": by_row}
        return run(tmp_path, lambda: family_model("qwen3_vl").requires_grad_(), **settings).gradients

    stock = train(16, stock=True)
    for share_prompts in ("auto", False):
        assert worst_error(train(2, share_prompts=share_prompts), stock) < 1e-4


@pytest.mark.parametrize("has_processor", [True, False])
def test_a_video_which_no_path_would_show_the_model_is_refused(tmp_path, has_processor):
    content = [[{"type": "video", "video": name}, {"type": "text", "text": "what?"}] for name in ("a.mp4", "b.mp4")]
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": parts}] for parts in content]})
    options = {"train_dataset": data, "eval_dataset": None} | (
        {"processing_class": processor()} if has_processor else {}
    )
    with pytest.raises(ValueError, match="a part of type 'video'"):
        build_trainer(tmp_path, family_model("qwen3_vl"), trainer_options=options, use_vllm=False).train()


def test_the_loss_sees_the_images_that_were_sampled_from_whatever_a_reward_draws_on_them(tmp_path):
    def gradients(paints):
        def reward(prompts, **columns):
            for prompt in prompts if paints else ():
                prompt[0]["content"][0]["image"].paste("red", (0, 0, 16, 16))
            return by_row(prompts=prompts, **columns)

        options = with_images() | {"rollout_func": None}
        model = partial(family_model, "qwen3_vl")
        return run(tmp_path, model, trainer_options=options, reward=reward, max_steps=1).gradients

    assert worst_error(gradients(True), gradients(False)) == 0


@pytest.mark.cpu
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("recomputes", [True, False])
def test_the_budget_of_trls_own_passes_has_room_for_the_image_encoder(tmp_path, recomputes, trains):
    """SmolVLM cuts an image into 17 tiles, and their activations are most of its memory."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config, images = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name)
    config.text_config.update({"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1})
    config.text_config.update({"num_hidden_layers": 1, "intermediate_size": 64})
    config.vision_config.update({"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1})
    config.vision_config.update({"num_hidden_layers": 4, "patch_size": 32})
    model, image = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).train(), picture(64, 64, 0)
    model.model.vision_model.requires_grad_(trains)  # the projector after it trains in any case
    if recomputes:
        model.gradient_checkpointing_enable()
    args = arguments(tmp_path, gradient_checkpointing=recomputes)
    lengths = measure_lengths(args, [{"prompt": "what?"}] * 50 + [{"prompt": "what?", "image": image}], images, 2048)

    def estimates(lengths):
        memory = PassMemory(pass_settings(args, None), Policy(model), False, 2000, lengths)
        return torch.tensor([memory.peak(Load(2000), Savings(0, False, 0, False)), 2000 * memory.scoring])

    (pixels,) = images.image_processor([image], return_tensors="pt")["pixel_values"]
    scale = torch.ones(1, requires_grad=True)  # which stands for the language model
    training = peak_bytes(lambda: (scale * model.model.vision_model(pixels).last_hidden_state).sum().backward())
    scoring = peak_bytes(torch.no_grad()(lambda: model.model.vision_model(pixels)))
    shares = (estimates(lengths) - estimates(lengths._replace(pixel_values=0))) / torch.tensor([training, scoring])
    assert 1 < shares.min() <= shares.max() < 2


def test_a_patch_may_be_given_by_both_its_sides():
    assert count_patches(AutoConfig.for_model("internvl"), 3 * 448 * 448) == 32 * 32
