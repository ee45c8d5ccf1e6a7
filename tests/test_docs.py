"""Runs each Python block of the README and docs/ that follows the line `<!-- tested -->`, and follows the links."""

import gc
import re

import pytest

from tests.helpers.launching import ROOT, save_tiny_model

MARK = "<!-- tested -->"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {
    f"{path.name}:{(line := text.count(chr(10), 0, block.start(1))) + 1}": (path, "\n" * line + block[1])
    for path, text in PAGES.items()
    for block in re.finditer(rf"^{MARK}\n+```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


def test_every_mark_is_on_a_block():
    assert len(BLOCKS) == sum(text.splitlines().count(MARK) for text in PAGES.values()) > 0


@pytest.mark.parametrize("place", BLOCKS)
def test_the_example_runs(place, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, code = BLOCKS[place]
    names = {"__name__": "__main__"}
    try:
        exec(compile(code.replace(MODEL, model), str(path), "exec"), names)
    finally:  # a process holds one engine at a time
        for sampler in (names.get("sampler"), getattr(names.get("trainer"), "sampler", None)):
            if sampler:
                sampler.close()
        names.clear()
        gc.collect()


def anchors(path):
    text = re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for pattern in ("*.md", "docs/*.md", "benchmarks/*.md", "examples/*.ipynb"):
        for page in ROOT.glob(pattern):
            for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
                target = page.parent / file if file else page
                if not target.exists() or (anchor and anchor not in anchors(target)):
                    broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
