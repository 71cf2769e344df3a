"""The README's program runs as a file, and does what its comments say."""

import re
import runpy
from pathlib import Path

import pytest

README = Path(__file__).parent.parent / "README.md"


def test_the_program(tmp_path, monkeypatch, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(program, "utf-8")
    names = runpy.run_path(str(tmp_path / "program.py"))

    printed, plain = capsys.readouterr().out, names["heat"].__wrapped__
    assert printed.startswith(re.search(r"# (\S+)\.\.\.", program)[1])
    assert float(printed) == pytest.approx((plain(0.2 + 1e-6) - plain(0.2 - 1e-6)) / 2e-6)
    assert names["losses"][-1] < names["losses"][0] / 10
    assert Path("mlp.a").read_bytes().startswith(b"!<arch>")
    assert "mlp_run" in Path("mlp.h").read_text("utf-8")
