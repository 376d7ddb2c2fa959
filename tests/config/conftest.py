import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.config import project


@pytest.fixture
def write(monkeypatch):
    """Writes files, given as name=text, in which `project` can be named."""
    monkeypatch.setitem(sys.modules, "project", project)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text, encoding="utf-8")

    with patch.dict(os.environ):
        yield write
