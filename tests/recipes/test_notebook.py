"""The notebook in examples/, run by a Jupyter kernel on a tiny model."""

import json

import nbformat
from nbclient import NotebookClient
from safetensors.torch import load_file

from tests.helpers.launching import ROOT, save_tiny_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_notebook_trains_exports_and_evaluates(tmp_path, monkeypatch):
    base = save_tiny_model(tmp_path / "base")
    notebook = nbformat.read(ROOT / "examples/first_model.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace(MODEL, base).replace("max_steps: 12", "max_steps: 2\ndecoder: transformers")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.output_type == "error"]  # `%run` shows them, and goes on
    shown = [output.data for output in outputs if "data" in output]
    assert any("image/png" in data for data in shown)
    assert "'role': 'assistant'" in shown[-1]["text/plain"]
    before = load_file(tmp_path / "base/model.safetensors")
    after = load_file(*(tmp_path / "models/sums").glob("*.safetensors"))
    assert any(not weight.equal(before[name]) for name, weight in after.items())
    report = json.loads((tmp_path / "runs/sums/eval-1/report.json").read_text())
    assert (report["prompts"], report["model"]["name"], report["baseline"]["name"]) == (10, "models/sums", base)
