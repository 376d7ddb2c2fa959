import re

from tests.strategies.runner import ROOT


def printed(words):
    """The manual's one block that has these words."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/clusters.md").read_text("utf-8"), re.M | re.S)
    (block,) = (block for block in blocks if words in block)
    return block
