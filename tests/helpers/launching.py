"""Running the launcher as a user does."""

import re
import subprocess
import sys
from pathlib import Path

from tests.helpers.models import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[2]


def save_tiny_model(folder, **options):
    tiny_model(**options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def run_python(*arguments, timeout=600):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, text=True, timeout=timeout,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def train_quickstart(folder, machine):
    """The quickstart on a tiny untrained model. Returns what it printed, and how far the held-out reward rose."""
    output = run_python(
        "-m", "accelerate.commands.launch", "--config_file", f"accelerate_configs/{machine}.yaml",
        "-m", "recipes.train", "--config", "quickstart", "--model_name_or_path", save_tiny_model(folder / "model"),
        "--output_dir", folder / "run", "--learning_rate", "2e-3", "--max_steps", "30",
        "--per_device_train_batch_size", "32",
    )  # fmt: skip
    before, after = map(float, re.search(r"([\d.]+) \[.*\] before, ([\d.]+) \[.*\] after", output).groups())
    return output, after - before
