"""Runs the manual: each page's `python` blocks as one program, then its `$ accel` and `$ python` lines."""

import re
from pathlib import Path

import pytest

from tests.manual import ROOT, blocks, commands, run, write_files

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TEXTS = {path.name: path.read_text("utf-8") for path in PAGES}


def run_page(text):
    write_files(text)
    if program := "\n".join(blocks(text, "python")):
        Path("example.py").write_text(program, "utf-8")
        run("python example.py")
    return {command: run(command) for command in commands(text)}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, text in TEXTS.items() if blocks(text, "python") or commands(text)])
def test_examples_run(page):
    outputs = run_page(TEXTS[page])
    if page == "tutorial.md":  # It says that one process, two, and a resumed run end alike.
        ends = [output for command, output in outputs.items() if re.search("=one$|devices=2", command)]
        losses = [float(re.findall(r"val_loss\W+([\d.]+)", output)[-1]) for output in ends]
        assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def test_links_lead_somewhere():
    links = [(path, link) for path in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", TEXTS[path.name])]
    assert links
    assert not [(path.name, link) for path, link in links if not (path.parent / link).exists()]
