"""Runs the examples and the advice in the table of hints, with the variables that they mention."""

import ast
import contextlib
import re

import numpy as np

import pullback as pb
from pullback._support.hints.table import list_hints

HINTS = list_hints()
ADVISED = [hint for hint in HINTS if hint.advice]
SETTINGS = "pb.config("  # such advice changes options for good, unless it is used in `with`


def _make_arrays():
    rng = np.random.default_rng(0)
    x, y, batch = (rng.uniform(0.1, 0.9, s).astype("f") for s in [(4, 4), (4, 4), (3, 4, 4)])
    spd = x @ x.T + np.eye(4, dtype="f")
    arrays = {"x": x, "y": y, "w": y, "batch": batch, "v": np.sort(y[0]), "mask": x > 0.5}
    arrays |= {"index": np.argsort(y, 1), "rows": np.array([2, 0, 3, 1]), "pairs": x.reshape(8, 2)}
    return arrays | {"spd": spd, "lower": np.linalg.cholesky(spd), "z": x + 1j * y}


ARRAYS = _make_arrays()


def make_variables(code, convert, library=None):
    """Those that `code` needs. `convert` makes a tensor, and `library` has `nn` and `optim`."""
    words = {"x", *re.findall(r"\w+", code)}
    found = {name: convert(ARRAYS[name].copy()) for name in words & ARRAYS.keys()}
    found |= {"np": np, "array": ARRAYS["x"].copy(), "contextlib": contextlib}
    found |= {"f": lambda a: (a * a * a).sum(), "scale": lambda a, n: a * n}
    found |= {"step": lambda total, a: (total + a, total * a)}
    if library and "w" in words:
        found["w"].requires_grad_()
    if library and words & {"model", "params", "optimizer"}:
        model = found["model"] = library.nn.BatchNorm1d(4)
        found["params"] = list(model.parameters())
        for parameter in found["params"]:
            parameter.grad = library.ones_like(parameter)
        found["optimizer"] = library.optim.SGD(found["params"], lr=0.1)
    return found


def make_ours(code, path=None):
    rng = pb.random.Generator(0) if "rng" in code else None
    return make_variables(code, pb.asarray, pb) | {"pb": pb, "rng": rng, "path": path}


def run(code, variables):
    """The value of the last expression or assignment. Other statements change `x`."""
    *first, last = ast.parse(code).body
    if isinstance(last, ast.Expr):
        result = last.value
    else:
        first.append(last)
        is_named = isinstance(last, ast.Assign) and isinstance(last.targets[0], ast.Tuple)
        result = last.targets[0] if is_named else ast.Name("x")
    exec(ast.unparse(ast.Module(first, [])), variables)
    return eval(ast.unparse(result), variables)


def run_advice(hint, path=None):
    if hint.advice.startswith(SETTINGS):
        with run(hint.advice, make_ours(hint.advice)):
            return None
    return run(hint.advice, make_ours(hint.advice, path))
