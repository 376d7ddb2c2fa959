"""Reading the manual's examples. `python -m tests.manual` draws the manual's pictures anew from their real output."""

import html
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parents[1]
_COLUMNS = 118
_COMMAND = re.compile(r"\$ |(accel|python|pip|make|torchrun|mpirun|srun) ")


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(text, language):
    """The blocks in that language, without those that are files of their own."""
    found = re.findall(r"^```([^\n]*)\n(.*?)^```", text, re.M | re.S)
    return [content for header, content in found if re.fullmatch(language, header)]


def write_files(text):
    """A block with a title is a file that the reader is told to save."""
    for name, content in re.findall(r'^```\w+ title="([^"]+)"\n(.*?)^```', text, re.M | re.S):
        Path(name).write_text(content, "utf-8")


def _lines(text, language):
    return re.sub(r" *\\\n *", " ", "".join(blocks(text, language))).splitlines()


def commands(text):
    """The commands of the `console` blocks, which tests/test_docs.py runs in order."""
    return [line[2:] for line in _lines(text, "console") if line.startswith("$ ")]


def other_commands(text):
    """Those of all other blocks, without their comments."""
    lines = _lines(text, "sh|bash|shell") + [line for line in _lines(text, "text|") if _COMMAND.match(line)]
    return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line).removeprefix("$ "))]


# tests/test_docs.py looks for calls of the next three, with literal arguments, to learn what other tests run.
def printed_block(page, words):
    """The page's one block that has these words."""
    (block,) = (block for block in blocks(read(page), ".*") if words in block)
    return block


def printed_command(page, words):
    """The page's one command that has these words, split as a shell would."""
    (command,) = (command for command in other_commands(read(page)) if words in command)
    return shlex.split(command)


def printed_arguments(page, words):
    """What follows `accel` in that command, with the repository's files named so that any folder will do."""
    command = printed_command(page, words)
    return [
        str(ROOT / word) if word.startswith("examples/") else word for word in command[command.index("accel") + 1 :]
    ]


def run(command):
    """The output of a command as it is printed, with this interpreter's accel. A comment may give its exit status."""
    program, *arguments = shlex.split(command, comments=True)
    arguments = [sys.executable, "-u", *{"accel": ["-m", "accel"], "python": []}[program], *arguments]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    status = re.search(r"# exits with (\d+)", command)
    assert result.returncode == (int(status[1]) if status else 0), f"{command}\n{result.stdout}"
    return result.stdout


def on_a_terminal(command):
    """What a command leaves on a terminal: the lines that it has not erased, with their colours."""
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(_COLUMNS)}
    environment.pop("NO_COLOR", None)
    output = b""
    with subprocess.Popen([sys.executable, "-m", *command.split()], stdout=theirs, stderr=theirs, env=environment) as p:
        os.close(theirs)
        with suppress(OSError):  # Linux raises where the output ends.
            while chunk := os.read(ours, 2**16):
                output += chunk
    assert p.returncode == 0, output
    lines = [""]
    for part in re.split(r"(\n|\x1b\[2K|\x1b\[1A)", re.sub(r"\r|\x1b\[\?25[hl]", "", output.decode())):
        if part == "\n":
            lines.append("")
        elif part == "\x1b[1A":  # The cursor goes up.
            lines.pop()
        else:
            lines[-1] = "" if part == "\x1b[2K" else lines[-1] + part
    return "\n".join(lines)


def picture(command, output):
    output = output.replace(os.getcwd() + os.sep, "").replace(f"{ROOT}{os.sep}", "")
    console = Console(width=_COLUMNS)
    rows = [*Text(f"$ {command}", "#9ece6a").wrap(console, _COLUMNS)]
    rows += Text.from_ansi(output.rstrip()).wrap(console, _COLUMNS)
    height, texts = 19 * len(rows) + 26, []
    for index, row in enumerate(rows):
        column = 0
        for text, style, _ in row.render(console):
            style = console.get_style(row.style or "none") + style
            color = style.color.get_truecolor().hex if style.color and not style.color.is_system_defined else "#c0caf5"
            # A curve's dots come from another font with other widths, so each piece is put in its own column.
            for piece in re.finditer(r"[!-~]+(?: +[!-~]+)*|─+|\S", text):
                x, width = 16 + 7.8 * (column + piece.start()), 7.8 * len(piece[0])
                place = f'x="{x:.1f}" y="{28 + 19 * index}" textLength="{width:.1f}"'
                texts.append(f'<text {place} fill="{color}" xml:space="preserve">{html.escape(piece[0])}</text>\n')
            column += len(text)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="960" height="{height}" viewBox="0 0 960 {height}" '
        'font-family="ui-monospace, Menlo, Consolas, monospace" font-size="13">\n'
        f'<rect width="960" height="{height}" rx="8" fill="#1a1b26"/>\n{"".join(texts)}</svg>\n'
    )


def main():
    text = read("docs/tutorial.md")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_files(text)
        for block, name in re.findall(r"(^```console\n[^`]*```)\n\n!\[[^]]*\]\(([^)]+)\)", text, re.M):
            outputs = [(command, run(command)) for command in commands(block)]
            (ROOT / "docs" / name).write_text(picture(*outputs[-1]), "utf-8")
        os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        (ROOT / "docs/demo.svg").write_text(picture("accel fit text", on_a_terminal("accel fit text")), "utf-8")
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
