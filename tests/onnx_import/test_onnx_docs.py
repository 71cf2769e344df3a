import runpy
from pathlib import Path

import pytest
from onnx import defs

from pullback.onnx._reading import NEWEST


@pytest.mark.skipif(defs.onnx_opset_version() < NEWEST, reason="this onnx lacks some operators")
def test_the_table_of_operators_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_onnx.py"))
    if script["PAGE"].read_text("utf-8") != script["page"]():
        pytest.fail("docs/onnx.md is stale: run `make docs`")
