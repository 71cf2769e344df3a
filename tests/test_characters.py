import runpy
from pathlib import Path

import pytest

main = runpy.run_path(str(Path(__file__).parent.parent / "examples/characters.py"))["main"]
LINE = "żółw 龜 walks slowly\n"


@pytest.mark.slow
def test_it_learns_a_text_as_windows_saves_it(tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(LINE * 60, "utf-8-sig", newline="\r\n")
    main([str(path), "--epochs", "60", "--write", "100"])
    assert LINE * 2 in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"short", "has 5 characters"), (LINE.encode("utf-16"), "not UTF-8")],
)
def test_bad_files(tmp_path, content, message):
    if content:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "text.txt")])
