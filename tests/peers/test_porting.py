"""The PyTorch script that the manual ports runs, and is as accurate as the port has to be."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "porting.md"


def test_the_original():
    (script,) = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    exec(script, names := {})
    assert names["accuracy"] > 0.9
