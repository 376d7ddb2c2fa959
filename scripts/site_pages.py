"""MkDocs hooks that add the README, the examples, the reference and the migration rules, so that each stands once."""

import json
import re
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from gaudi_table import STATUS
from mkdocs.structure.files import File, Files
from public_api import PACKAGES, exports, is_ours, is_public, members

from accel.accelerators import registry
from accel.migration.rules import table
from accel.migration.target import Target

ROOT = Path(__file__).parents[1]
OWN_PAGES = ("accel.Trainer", "accel.Module", "accel.DataModule", "accel.Callback", "accel.Engine")
_SOURCE_LINK = re.compile(r"\[`([\w.]+)`\]\((?:\.\./)*(?:accel|strategies)(?:/[\w/.]*)?\)")
OBJECTS = {f"{package}.{name}": value for package in PACKAGES for name, value in exports(package).items()}


def on_config(config: Any) -> None:
    (section,) = (entry for entry in config.nav if isinstance(entry, dict) and "Reference" in entry)
    section["Reference"] = ["reference.md", *(f"reference/{path}.md" for path in (*OWN_PAGES, *PACKAGES))]


def on_files(files: Files, config: Any) -> Files:
    pages = {f"reference/{package}.md": _package_page(package) for package in PACKAGES}
    pages |= {f"reference/{path}.md": f"---\ntitle: {path}\n---\n\n{_entry(path, level=1)}" for path in OWN_PAGES}
    pages["index.md"] = (ROOT / "README.md").read_text("utf-8")
    examples = (path for path in ROOT.glob("examples/**/*") if path.suffix in (".md", ".py", ".yaml", ".toml"))
    for path in (ROOT / "CONTRIBUTING.md", *examples):
        pages[path.relative_to(ROOT).as_posix()] = path.read_text("utf-8")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links are written for the repository, in which the manual is one folder down."""
    if page.file.src_uri == "migration-rules.md":
        markdown += _migration_rules()
        page.meta["hide"] = ["toc"]  # The table needs the width.
    markdown = _SOURCE_LINK.sub(partial(_link_to_reference, "../" * page.file.src_uri.count("/")), markdown)
    markdown = re.sub(r"\]\(((?:\.\./)*)docs/", r"](\1", markdown)
    markdown = re.sub(r"\]\(\.\./(examples/|CONTRIBUTING)", r"](\1", markdown.replace("](../README.md", "](index.md"))
    markdown = markdown.replace("](examples/finetune)", "](examples/finetune/README.md)")
    return markdown.replace("](examples/plugin)", "](examples/plugin/pyproject.toml)")


def _migration_rules() -> str:
    targets = ("hpu", "xpu", "mps", "xla", "cpu")
    tables = [table(Target(registry.lookup(name)(), name == "cpu")) for name in targets]
    rows = [["call, and its effect on HPU", *map(str.upper, targets)], ["---"] * (1 + len(targets))]
    for name, rule in sorted(tables[0].items()):
        call = f"`{name}`" if rule.call in STATUS else f"`{name}` *"
        rows.append([f"{call}<br>{rule.effect}", *(other[name].verdict for other in tables)])
    head = "\n## All rules\n\nA star marks a rule that Intel's table lacks.\n\n"
    return head + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _link_to_reference(root: str, link: re.Match[str]) -> str:
    """In the repository a public name links to its source, and here to its entry."""
    if link[1] in PACKAGES:
        return f"[`{link[1]}`]({root}reference/{link[1]}.md)"
    name, dot, member = link[1].partition(".")
    path = next((path for path in OBJECTS if path.endswith(f".{name}")), None)
    return f"[`{link[1]}`][{_first_name(path) + dot + member if path else link[1]}]"


def _first_name(path: str) -> str:
    return next(other for other, value in OBJECTS.items() if value is OBJECTS[path])


def _package_page(package: str) -> str:
    parts = [f"# {package}", (import_module(package).__doc__ or "").strip()]
    for name, value in exports(package).items():
        path = f"{package}.{name}"
        if (first := _first_name(path)) != path or path in OWN_PAGES:
            parts.append(f"## {name}\n\n{'See' if first == path else 'Another name for'} [`{first}`][{first}].")
        else:
            parts.append(_entry(path, level=2) if is_ours(value) else f"## {name}\n\nFrom `{value.__module__}`.")
    return "\n\n".join(parts)


def _entry(path: str, level: int) -> str:
    value = OBJECTS[path]
    options: dict[str, Any] = {"heading_level": level, "show_root_full_path": level == 1}
    if isinstance(value, type):
        options["members"] = options["inherited_members"] = [name for name, text in members(value).items() if text]
        options["show_bases"] = all(map(is_public, value.__bases__))
    return f"::: {path}\n    options: {json.dumps(options)}"
