import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

main = runpy.run_path(str(Path(__file__).parent.parent / "examples/classify.py"))["main"]


def accuracy(capsys):
    output = capsys.readouterr()
    assert "100%" in output.err
    return float(re.fullmatch(r"test accuracy (\d\.\d{3})", output.out.splitlines()[-1])[1])


def idx(array):
    sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


@pytest.fixture
def folder(tmp_path):
    """Noisy images whose class is their bright row, saved in each of the usual ways."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 90)
    images = rng.integers(0, 50, (90, 3, 4)) + 200 * np.eye(3)[labels, :, None]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[:60])))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(labels[:60]))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(images[60:]))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(labels[60:]))
    return tmp_path


@pytest.mark.parametrize("arguments", [[], ["--model", "cnn", "--epochs", "20"]], ids=str)
def test_digits(capsys, arguments):
    main(arguments)
    assert accuracy(capsys) >= 0.96


def test_files(folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    main(["--data", str(folder), "--epochs", "40"])
    assert accuracy(capsys) == 1


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images*", lambda data: data[:-20], "train-images-idx3-ubyte.gz is truncated"),
        ("train-images*", lambda data: data[:-8] + bytes(8), "cannot read .*train-images.*CRC"),
        ("train-labels*", lambda data: data[:-1], "truncated: .* takes 60 bytes, not 59"),
        ("train-labels*", lambda data: data + b"\0", "too long"),
        ("train-labels*", lambda data: b"", "only 0 bytes"),
        ("train-labels*", lambda data: b"<html>Not found</html>", "not an IDX file"),
        ("train-labels*", lambda data: idx(np.zeros(59)), "60 train images, but 59 labels"),
        ("train-labels*", lambda data: idx(np.zeros(0)), "is empty"),
        ("t10k-images*", lambda data: idx(np.zeros((30, 4, 3))), r"\(3, 4\), but .* \(4, 3\)"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    (path,) = folder.glob(name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=message):
        main(["--data", str(folder)])


def test_missing_files(folder):
    (folder / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(SystemExit, match="has no train-labels-idx1-ubyte or"):
        main(["--data", str(folder)])
    with pytest.raises(SystemExit, match="nowhere is not a folder"):
        main(["--data", str(folder / "nowhere")])


@pytest.mark.parametrize(
    ("module", "package"), [("tqdm", "tqdm"), ("sklearn.datasets", "scikit-learn")]
)
def test_missing_packages(module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=f"pip install {package}"):
        main([])
