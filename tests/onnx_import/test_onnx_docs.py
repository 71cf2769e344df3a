import runpy
from pathlib import Path

import pytest


def test_the_table_of_operators_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_onnx.py"))
    if script["PAGE"].read_text("utf-8") != script["page"]():
        pytest.fail("docs/onnx.md is stale: run `make docs`")
