import json

from tests.cli.helpers import TINY, in_new_process, write_text


def test_the_parts_add_up_to_the_peak():
    report = json.loads(in_new_process("estimate", "text", *TINY, write_text(), "--json").stdout)
    assert report["fits"] is True
    assert report["weights_bytes"] == 4 * report["parameters"]
    parts = ("weights", "gradients", "optimizer", "activations")
    assert sum(report[f"{part}_bytes"] for part in parts) == report["peak_bytes"]
