"""Runs the manual: each page's `python` blocks as one program, then its `$ accel` lines."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("$ accel ")]


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, f"{arguments}\n{result.stdout}\n{result.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") or commands(page)])
def test_examples_run(page):
    if program := "\n".join(blocks(page, "python")):
        Path("example.py").write_text(program, "utf-8")
        run("example.py")
    for command in commands(page):
        run("-m", *command)


def test_links_lead_somewhere():
    links = [
        (path, link) for path in PAGES.values() for link in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text("utf-8"))
    ]
    assert links
    assert not [(path.name, link) for path, link in links if not (path.parent / link).exists()]
