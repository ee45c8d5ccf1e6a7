"""The launcher: `accelerate launch --config_file ... -m recipes.train --config quickstart [--key value ...]`."""

import logging
import pkgutil
import sys
from typing import Any

from datasets import load_dataset
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from trl import get_peft_config, get_quantization_config

from recipes import sums
from recipes.config import parse
from trainers import GRPOTrainer


class Progress(TrainerCallback):
    """One short line for each logged step, in place of a dict of forty metrics."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if state.is_world_process_zero and "reward" in logs:
            print(
                f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}  reward {logs['reward']:.3f}"
                f"  length {logs['completions/mean_length']:5.1f}  {logs.get('step_time', 0):.1f} s",
                flush=True,
            )


def main(argv: list[str]) -> None:
    try:
        recipe, args, model_args = parse(argv)
    except ValueError as error:
        sys.exit(f"error: {error}")
    logging.basicConfig(format="%(message)s")
    for package in ("rollout", "trainers"):
        logging.getLogger(package).setLevel(logging.INFO if args.process_index == 0 else logging.WARNING)

    data = sums.load() if recipe.dataset_name == "sums" else load_dataset(recipe.dataset_name, recipe.dataset_config)
    rewards = [
        sums.sums_reward if name == "sums_reward" else pkgutil.resolve_name(name) for name in recipe.reward_funcs
    ]
    args.model_init_kwargs = {
        "revision": model_args.model_revision,
        "attn_implementation": model_args.attn_implementation,
        "dtype": model_args.dtype,
        **(args.model_init_kwargs or {}),
    }
    trainer = GRPOTrainer(
        model_args.model_name_or_path,
        rewards,
        args,
        train_dataset=data[recipe.dataset_train_split],
        eval_dataset=data[recipe.dataset_test_split] if args.do_eval else None,
        quantization_config=get_quantization_config(model_args),
        peft_config=get_peft_config(model_args),
        callbacks=[Progress()],
    )
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)

    before = trainer.evaluate()["eval_reward"] if args.do_eval else None
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    say = trainer.accelerator.print
    if before is not None:
        say(f"\nReward on held-out prompts: {before:.3f} before, {trainer.evaluate()['eval_reward']:.3f} after")
    for prompt, completion in list(
        dict(zip(map(_text, trainer._logs["prompt"]), trainer._logs["completion"], strict=True)).items()
    )[:4]:
        say(f"  {prompt[-80:]!r} -> {_text(completion)[:80]!r}")
    say(f"The model is saved in {args.output_dir}")


def _text(turns: Any) -> str:
    return turns if isinstance(turns, str) else str(turns[-1].get("content"))


if __name__ == "__main__":
    main(sys.argv[1:])
