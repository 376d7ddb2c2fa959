"""MkDocs hooks that add the README, the examples and the reference, so that each stands once in the repository."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PACKAGES = (
    *("accel", "accel.callbacks", "accel.loggers", "accel.profilers", "accel.strategies", "accel.accelerators"),
    *("accel.tuner", "accel.weights", "accel.testing", "accel.utilities", "accel.operators", "accel.export"),
)


def on_config(config: Any) -> None:
    (section,) = (entry for entry in config.nav if isinstance(entry, dict) and "Reference" in entry)
    section["Reference"] = [f"reference/{package}.md" for package in PACKAGES]


def on_files(files: Files, config: Any) -> Files:
    pages = {f"reference/{package}.md": _reference(package) for package in PACKAGES}
    pages["index.md"] = (ROOT / "README.md").read_text("utf-8")
    examples = (path for path in ROOT.glob("examples/**/*") if path.suffix in (".md", ".py", ".yaml", ".toml"))
    for path in (ROOT / "CONTRIBUTING.md", *examples):
        pages[path.relative_to(ROOT).as_posix()] = path.read_text("utf-8")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, in which the manual is one folder down."""
    markdown = re.sub(r"\]\(((?:\.\./)*)docs/", r"](\1", markdown)
    markdown = re.sub(r"\]\(\.\./(examples/|CONTRIBUTING)", r"](\1", markdown.replace("](../README.md", "](index.md"))
    markdown = markdown.replace("](examples/finetune)", "](examples/finetune/README.md)")
    return markdown.replace("](examples/plugin)", "](examples/plugin/pyproject.toml)")


def _reference(package: str) -> str:
    module = import_module(package)
    first_names: dict[int, str] = {}
    lines = [f"# {package}", (module.__doc__ or "").strip()]
    for name in sorted(module.__all__, key=lambda name: (name != getattr(getattr(module, name), "__name__", ""), name)):
        first = first_names.setdefault(id(getattr(module, name)), name)
        home = getattr(getattr(module, name), "__module__", package)
        if first != name:
            lines.append(f"## {name}\n\nAnother name for `{first}`.")
        else:
            lines.append(f"::: {package}.{name}" if home.startswith("accel") else f"## {name}\n\nFrom `{home}`.")
    return "\n\n".join(lines)
