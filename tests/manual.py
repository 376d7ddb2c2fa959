"""Reading the manual's examples. `python -m tests.manual` draws the tutorial's pictures anew from their real output."""

import html
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
_COLUMNS = 118


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def write_files(text):
    """A block with a title is a file that the reader is told to save."""
    for name, content in re.findall(r'^```\w+ title="([^"]+)"\n(.*?)^```', text, re.M | re.S):
        Path(name).write_text(content, "utf-8")


def commands(text):
    lines = "".join(blocks(text, "console")).replace("\\\n", " ").splitlines()
    return [line[2:] for line in lines if line.startswith(("$ accel ", "$ python "))]


def run(command):
    """The output of a command as it is printed, with this interpreter's accel."""
    program, *arguments = shlex.split(command, comments=True)
    arguments = [sys.executable, "-u", *(["-m", "accel"] if program == "accel" else []), *arguments]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}"
    return result.stdout


def picture(command, output):
    output = output.replace(os.getcwd() + os.sep, "").replace(f"{ROOT}{os.sep}", "")
    wrap = textwrap.TextWrapper(_COLUMNS, subsequent_indent="    ", replace_whitespace=False).wrap
    rows = [(part, "#9ece6a") for part in wrap(f"$ {command}")]
    rows += [(part, "#c0caf5") for line in output.splitlines() for part in wrap(line) or [""]]
    height = 19 * len(rows) + 26
    texts = (
        f'<text x="16" y="{28 + 19 * index}" fill="{color}" xml:space="preserve">{html.escape(row)}</text>\n'
        for index, (row, color) in enumerate(rows)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="960" height="{height}" viewBox="0 0 960 {height}" '
        'font-family="ui-monospace, Menlo, Consolas, monospace" font-size="13">\n'
        f'<rect width="960" height="{height}" rx="8" fill="#1a1b26"/>\n{"".join(texts)}</svg>\n'
    )


def main():
    text = (ROOT / "docs/tutorial.md").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_files(text)
        for block, name in re.findall(r"(^```console\n[^`]*```)\n\n!\[[^]]*\]\(([^)]+)\)", text, re.M):
            outputs = [(command, run(command)) for command in commands(block)]
            (ROOT / "docs" / name).write_text(picture(*outputs[-1]), "utf-8")
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
