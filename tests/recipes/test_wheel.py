"""The package as a user gets it: installed in a new environment, and run from outside the checkout.

The new environment borrows this one's dependencies, which take gigabytes, but not its copy of the project.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers.launching import ROOT, save_tiny_model

UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, text=True, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def install(requirement, folder):
    """Returns the new environment's Python, and its site-packages."""
    folder.mkdir()
    run(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    python = folder / "env/bin/python"
    run(UV, "pip", "install", "--python", python, "--no-deps", requirement, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python, packages


def contents(packages):
    files = (path for name in ("rollout", "trainers", "recipes") for path in (packages / name).rglob("*"))
    return {str(path.relative_to(packages)): path.read_bytes() for path in files if path.suffix in (".py", ".yaml")}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(UV, "build", "--out-dir", folder, cwd=ROOT)  # by way of the source distribution
    return install(*folder.glob("*.whl"), folder / "user")


def test_the_wheel_holds_every_module_recipe_and_accelerate_config(from_wheel):
    configs = {
        f"recipes/accelerate_configs/{path.name}": path.read_bytes() for path in ROOT.glob("accelerate_configs/*.yaml")
    }
    assert contents(from_wheel[1]) == contents(ROOT) | configs


def test_a_git_url_installs_the_same_files(from_wheel, tmp_path):
    source = tmp_path / "source"
    for name in ("rollout", "trainers", "recipes", "accelerate_configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy", cwd=source)
    assert contents(install(f"git+{source.as_uri()}", tmp_path / "user")[1]) == contents(from_wheel[1])


@pytest.mark.cpu
def test_the_installed_quickstart_learns(from_wheel, tmp_path):
    python, packages = from_wheel
    machine = run(python.with_name("volley"), "cpu", cwd=tmp_path)
    assert Path(machine).is_relative_to(packages)
    output = run(
        python, "-m", "accelerate.commands.launch", "--config_file", machine, "-m", "recipes.train",
        "--config", "quickstart", "--model_name_or_path", save_tiny_model(tmp_path / "model"),
        "--learning_rate", "2e-3", "--max_steps", 30, "--per_device_train_batch_size", 32, cwd=tmp_path,
    )  # fmt: skip
    before, after = map(float, re.search(r"([\d.]+) \[.*\] before, ([\d.]+) \[.*\] after", output).groups())
    assert after > before + 0.1
    assert (tmp_path / "runs/quickstart/reward.png").exists()
