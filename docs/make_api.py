"""Write docs/api.md from the docstrings. `make docs` runs this."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pullback as pb

INTRODUCTION = """\
# API reference

Generated from the docstrings by `make docs`. The examples assume:

```python
import numpy as np
import pullback as pb
from pullback import nn, optim
```"""


class Ellipsized:
    def __repr__(self) -> str:
        return "..."


def signature(f: Any, is_method: bool = False) -> str:
    """Without annotations, and without defaults that print as an address."""
    parameters = [
        p.replace(
            annotation=p.empty, default=Ellipsized() if " at 0x" in repr(p.default) else p.default
        )
        for p in inspect.signature(f).parameters.values()
    ]
    return str(inspect.Signature(parameters[is_method:]))


def prose(thing: Any) -> str:
    """Its docstring, with the examples fenced."""
    if not (text := inspect.getdoc(thing)):
        raise ValueError(f"{thing!r} is public, but has no docstring")
    return re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", text)


def members(kind: type) -> Iterator[str]:
    """The documented methods and properties that no public base class already shows."""
    shown = [base for base in kind.__mro__[1:] if is_public(base)]
    for name, member in inspect.getmembers_static(kind):
        inherited = any(hasattr(base, name) for base in shown)
        is_static = isinstance(member, staticmethod)
        member = member.__func__ if is_static else member
        is_method = inspect.isfunction(member)
        if name[0] != "_" and not inherited and (is_method or isinstance(member, property)):
            call = signature(member, is_method=not is_static) if is_method else ""
            summary = " ".join(prose(member).split("\n\n")[0].split())
            yield f"- `{name}{call}`: {summary}"


def is_public(kind: type) -> bool:
    return any(kind is getattr(module, kind.__name__, None) for module in (pb, *submodules()))


def submodules() -> list[ModuleType]:
    return [x for name in sorted(pb.__all__) if inspect.ismodule(x := getattr(pb, name))]


def entry(prefix: str, names: list[str], thing: Any) -> Iterator[str]:
    name = thing.__name__ if thing.__name__ in names else names[0]
    is_class = inspect.isclass(thing)
    if thing is pb.Tensor or (is_class and thing.__init__ is object.__init__):
        call = ""
    else:
        call = signature(thing.__init__, is_method=True) if is_class else signature(thing)
    yield f"### `{prefix}.{name}{call}`"
    yield prose(thing)
    if aliases := [f"`{prefix}.{other}`" for other in names if other != name]:
        yield f"Also called {', '.join(aliases)}."
    if is_class and (listed := "\n".join(members(thing))):
        yield listed


def callables(module: ModuleType) -> dict[Any, list[str]]:
    """Each public function and class, with its names."""
    found: dict[Any, list[str]] = {}
    for name in sorted(module.__all__):
        if name[0] != "_" and callable(thing := getattr(module, name)):
            found.setdefault(thing, []).append(name)
    return found


def topic(thing: Any) -> str:
    if thing is pb.Tensor:
        return "Tensors"
    if thing in (pb.config, pb.explain, pb.profile, pb.realize):
        return "Options and inspection"
    is_array_function = {"_array", "_extras"} & {
        *Path(inspect.getfile(inspect.unwrap(thing))).parts[-3:]
    }
    return "Array functions" if is_array_function else "Transformations"


def reference() -> str:
    values = [name for name in sorted(pb.__all__) if not callable(getattr(pb, name))]
    constants = [f"`pb.{name}`" for name in values if not inspect.ismodule(getattr(pb, name))]
    sections: dict[str, list[str]] = {
        "Tensors": [f"The element types and constants are {', '.join(constants)}."],
        "Transformations": [],
        "Options and inspection": [],
        "Array functions": [],
    }
    for thing, names in callables(pb).items():
        sections[topic(thing)] += entry("pb", names, thing)
    for module in submodules():
        prefix = module.__name__.replace("pullback", "pb")
        sections[prefix] = [prose(module)]
        for thing, names in callables(module).items():
            sections[prefix] += entry(prefix, names, thing)
    links = (f"[{t}](#{t.lower().replace(' ', '-').replace('.', '')})" for t in sections)
    parts = [INTRODUCTION, " · ".join(links)]
    for title, blocks in sections.items():
        parts += [f"## {title}", *blocks]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8", newline="\n")
