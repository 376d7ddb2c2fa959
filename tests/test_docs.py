"""Runs the manual: each page's `python` blocks as one program, then the commands of its `console` blocks.

Any other command must be run by a test that takes it from the page, or stand in NOT_RUN.
"""

import re
import shlex
from pathlib import Path

import pytest

from accel.cli import main
from tests import manual
from tests.manual import ROOT, blocks, commands, other_commands, read, run, write_files

PATHS = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]
PAGES = {page: read(page) for page in sorted(path.relative_to(ROOT).as_posix() for path in PATHS)}
NOT_RUN = {
    r"pip install .*|micromamba create .*|python -c .* > torch.txt": "installs",
    r"export (LD_LIBRARY_PATH|VK_\w+)=.*": "points to an installed Vulkan driver, as scripts/test-vgf.sh does",
    r"make (demo|test|lint|bench)\b.*": "builds an environment, and then runs a suite or a command that is tested",
    r"accel .*(--to hpu|accelerator=tpu) .*": "needs a card",
}


def run_page(text):
    write_files(text)
    if program := "\n".join(blocks(text, "python")):
        Path("example.py").write_text(program, "utf-8")
        run("python example.py")
    return {command: run(command) for command in commands(text)}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if blocks(text, "python") or commands(text)])
def test_examples_run(page):
    outputs = run_page(PAGES[page])
    if page == "docs/tutorial.md":  # It says that one process, two, and a resumed run end alike.
        ends = [output for command, output in outputs.items() if re.search("=one$|devices=2", command)]
        losses = [float(re.findall(r"val_loss\W+([\d.]+)", output)[-1]) for output in ends]
        assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def taken_by_other_tests():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    for kind, page, words in re.findall(r'printed_(block|command|arguments)\(\s*"([^"]+)",\s*"([^"]+)"', source):
        if kind == "block":
            yield from map(shlex.split, other_commands(f"```sh\n{manual.printed_block(page, words)}```"))
        else:
            yield manual.printed_command(page, words)


def test_each_command_is_run_or_has_a_reason():
    found = [(page, command) for page, text in PAGES.items() for command in other_commands(text)]
    for path in ROOT.glob("examples/*/*.yaml"):
        found += [(path.name, command) for command in re.findall(r"#.*?(accel fit .*)", path.read_text("utf-8"))]
    taken = list(taken_by_other_tests())
    left = [(page, command) for page, command in found if shlex.split(command) not in taken]
    assert not [(page, command) for page, command in left if not any(re.fullmatch(rule, command) for rule in NOT_RUN)]
    assert not [rule for rule in NOT_RUN if not any(re.fullmatch(rule, command) for _, command in left)]


def test_commands_that_the_prose_names_exist(capsys):
    text = "\n".join(PAGES.values())
    for name, rest in set(re.findall(r"`accel ([a-z]+)([^`]*)`", text)):
        assert main([name, "--help"]) == 0, name
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), name + rest
    assert set(re.findall(r"(?:`|^)make ([\w-]+)(?:`| +#| ARGS|$)", text, re.M)) <= set(
        re.findall(r"^([\w-]+):", read("Makefile"), re.M)
    )


def test_links_lead_somewhere():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    assert links
    assert not [(page, link) for page, link in links if not ((ROOT / page).parent / link).exists()]


def test_each_page_is_in_the_readmes_table_and_the_sites_navigation():
    table, navigation = PAGES["README.md"].partition("## The manual")[2], read("mkdocs.yml")
    for page in PAGES.keys() - {"README.md"}:
        assert f"]({page.removesuffix('/README.md')})" in table, page
        assert f"- {page.removeprefix('docs/')}\n" in navigation, page
