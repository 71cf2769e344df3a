"""The examples of solvers check themselves against known answers, and exit if they miss."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "printed"), [("reaction", "within four standard errors"), ("conductivity", "0.0735")]
)
def test_example(name, printed, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]([])
    assert printed in capsys.readouterr().out
