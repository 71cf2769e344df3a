"""Reads `table.txt`, whose head describes its format, and words its rows."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

# What each name that starts an example stands for here.
OWNERS = dict.fromkeys(["torch", "jax", "jnp", "np"], "pullback") | {"F": "pullback.nn"}
OWNERS |= dict.fromkeys(["x", "v", "batch", "mask", "rows", "loss"], "Tensor")
OWNERS |= {
    "model": "Module",
    "nn": "pullback.nn",
    "optim": "pullback.optim",
    "optax": "pullback.optim",
}
OWNERS |= {"rng": "Generator", "config": "config"}

# For float(x) or np.asarray(x) under `grad`. `detach()` would end the error and lose the gradient.
KEEP_DERIVATIVE = (
    "Keep it a tensor: write pb.exp(x) for math.exp(x), pb.stack([x, y]) for np.array([x, y]), "
    "and x itself for float(x). Other libraries' code needs pb.callback inside pb.custom_vjp. "
    "To only look at the value, print it, or return it with has_aux=True."
)


class Hint(NamedTuple):
    tag: str  # what kind of mistake it answers; empty for a name that does not exist
    example: str
    advice: str  # code that does the same, if there is any
    note: str

    def __str__(self) -> str:
        instead = f"Instead of `{self.example}`, write `{self.advice}`." if self.advice else ""
        return f"{instead} {self.note}".strip()


@cache
def _read_rows() -> list[str]:
    with open(os.path.join(os.path.dirname(__file__), "table.txt"), encoding="utf-8") as file:
        lines = file.read().replace("\n    ", " ").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def _parse(row: str) -> Iterator[Hint]:
    code, _, note = row.partition(" # ")
    left, _, advice = code.partition(" => ")
    if choices := re.search(r"\{([\w:,]+)\}", left):
        left = left.replace(choices[0], "{}")
    for choice in choices[1].split(",") if choices else [""]:
        theirs, _, ours = choice.partition(":")
        tag, _, example = left.replace("{}", theirs).rpartition(" | ")
        yield Hint(tag, example.strip(), advice.strip().replace("{}", ours or theirs), note)


def list_hints() -> list[Hint]:
    return [hint for row in _read_rows() for hint in _parse(row)]


def list_attributes(owner: str) -> set[str]:
    """The attributes of a class that have hints. It runs on import, so it reads only their rows."""
    starts = tuple(f"{root}." for root, meant in OWNERS.items() if meant == owner)
    found = set()
    for row in _read_rows():
        if row.startswith(starts):
            name = row.partition(" ")[0].partition("(")[0].split(".")[1]
            prefix, _, rest = name.partition("{")
            choices, _, suffix = rest.partition("}")
            found |= {prefix + choice.partition(":")[0] + suffix for choice in choices.split(",")}
    return found


def find_path(hint: Hint) -> list[str]:
    """The first dotted name in its example, as it would be spelt here."""
    found = re.search(rf"\b({'|'.join(OWNERS)})\.([\w.]+)", hint.example)
    assert found, hint
    return f"{OWNERS[found[1]]}.{found[2]}".split(".")


@cache
def _index() -> dict[str, list[Hint]]:
    """Tagged hints by their tag, and the others by each prefix of their dotted name."""
    index: dict[str, list[Hint]] = {}
    for hint in list_hints():
        path = find_path(hint)
        prefixes = [".".join(path[: end + 1]) for end in range(1, len(path))]
        for key in ["".join(hint.tag.partition("=")[:2])] if hint.tag else prefixes:
            index.setdefault(key, []).append(hint)
    return index


def find_hints(key: str) -> list[Hint]:
    """Those for a name such as "Tensor.view", a keyword ("dim=") or a call ("zeros()")."""
    return _index().get(key, [])


def add_hints(problem: object, hints: Iterable[Hint | str]) -> str:
    """The message for an error: its cause, and then each hint on a line."""
    lines = "\n".join(dict.fromkeys(map(str, hints)))
    return f"{problem}. {lines}" if lines else str(problem)


def explain(problem: object, key: str) -> str:
    """`add_hints`, with those for `key`."""
    return add_hints(problem, find_hints(key))
