"""Write the API reference, docs/api/, from the docstrings. `make docs` runs this.

A docstring is Markdown, with `>>>` examples and the sections `Args:`, `Attributes:`, `Returns:` and
`Raises:`. The pages use only what both Git hosts and MkDocs render.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pullback as pb

FOLDER = Path(__file__).with_name("api")
INTRODUCTION = """\
# API reference

Every public name, generated from the docstrings by `make docs`. The examples assume:

```python
import numpy as np
import pullback as pb
from pullback import nn, optim
```

A *tree* is any nesting of tuples, lists, dicts, dataclasses and modules, with tensors as leaves."""

# The pages of the top level: title, summary and names. The last takes all the other names.
SUBJECTS = {
    "tensor": ("Tensors", "The array type, its element types, and the tape.", "Tensor no_grad"),
    "transformations": (
        "Transformations",
        "Derivatives, custom rules and vectorisation.",
        "grad value_and_grad jvp vjp linearize linear_transpose jacfwd jacrev hessian "
        "stop_gradient checkpoint custom_jvp custom_vjp vmap",
    ),
    "control": (
        "Control flow",
        "Loops and branches that depend on values.",
        "scan fori_loop while_loop cond switch associative_scan",
    ),
    "compiling": (
        "Compiling",
        "Compiling functions, exporting them, and adding operations.",
        "jit script compile Spec eval_shape export kernel callback realize",
    ),
    "files": ("Files", "Saving and loading trees of tensors.", "save load"),
    "options": (
        "Options and inspection",
        "Settings, mixed precision, and ways to see what runs.",
        "config autocast explain profile debug_print",
    ),
    "functions": (
        "Array functions",
        "Those of NumPy and the Array API, and a few more.\n\nSee docs/differences.md.",
        "",
    ),
}
SECTIONS = {"Args:": "Arguments", "Attributes:": "Attributes", "Raises:": "Raises"}
WIDTH = 88  # of a signature


class Entry(NamedTuple):
    thing: Any
    names: list[str]  # its own, and then its aliases

    @property
    def title(self) -> str:
        """The word "class" keeps the anchor of `Softmax` apart from that of `softmax`."""
        return "class " * self.names[0][0].isupper() + f"`{self.names[0]}`"

    @property
    def anchor(self) -> str:
        return self.title.lower().replace("`", "").replace(" ", "-")


class Page(NamedTuple):
    file: str
    title: str
    text: str
    prefix: str
    entries: list[Entry]
    constants: list[str]


def list_entries(module: ModuleType) -> list[Entry]:
    """Its functions and classes by name, after the base classes that hold the shared methods."""
    found: dict[Any, list[str]] = {}
    for name in sorted(module.__all__):
        if name[0] != "_" and callable(thing := getattr(module, name)):
            found.setdefault(thing, []).append(name)
    roots = {root for x in found for root in [b for b in bases(x) if b in found][-1:]}
    entries = [Entry(x, sorted(names, key=x.__name__.__ne__)) for x, names in found.items()]
    return sorted(entries, key=lambda entry: (entry.thing not in roots, entry.names[0].lower()))


def bases(thing: Any) -> tuple[type, ...]:
    return getattr(thing, "__mro__", ())[1:]


def list_constants(module: ModuleType) -> list[str]:
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    return [name for name, x in values.items() if not callable(x) and not inspect.ismodule(x)]


def walk(module: ModuleType) -> Iterator[ModuleType]:
    for name in sorted(module.__all__):
        if inspect.ismodule(inner := getattr(module, name)):
            yield from (inner, *walk(inner))


@cache
def list_pages() -> list[Page]:
    pages, rest = [], {entry.names[0]: entry for entry in list_entries(pb)}
    for file, (title, text, names) in SUBJECTS.items():
        entries = [rest.pop(name) for name in names.split() or list(rest)]
        constants = list_constants(pb) if file == "tensor" else []
        pages.append(Page(f"{file}.md", title, text, "pb", entries, constants))
    for module in walk(pb):
        name = module.__name__.removeprefix("pullback.")
        contents = list_entries(module), list_constants(module)
        pages.append(Page(f"{name}.md", f"pb.{name}", read_doc(module), f"pb.{name}", *contents))
    return pages


@cache
def find_homes() -> dict[Any, tuple[Page, Entry]]:
    """Where each thing is documented: on the first page that has it."""
    return {entry.thing: (page, entry) for page in list_pages()[::-1] for entry in page.entries}


@cache
def find_urls() -> dict[str, str]:
    pairs = ((page, entry) for page in list_pages() for entry in page.entries)
    return {f"{p.prefix}.{name}": f"{p.file}#{e.anchor}" for p, e in pairs for name in e.names}


def read_doc(thing: Any) -> str:
    if not (text := inspect.getdoc(thing)):
        raise ValueError(f"{thing!r} is public, but has no docstring")
    return text


def list_parameters(f: Any, is_bound: bool = False) -> list[inspect.Parameter]:
    """Without those that only catch another library's arguments, to refuse them with a hint."""
    parameters = list(inspect.signature(f).parameters.values())[is_bound:]
    return [p for p in parameters if p.name not in ("foreign", "surplus")]


def format_call(name: str, parameters: list[inspect.Parameter]) -> str:
    """Without annotations, and without defaults that print as an address."""
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return name + re.sub(r"<[^<>]*(<locals>[^<>]*)? at 0x\w+>", "...", str(plain))


def fence(call: str) -> str:
    lines = textwrap.wrap(call, WIDTH, subsequent_indent="    ", break_long_words=False)
    return "\n".join(["```python", *lines, "```"])


def add_links(text: str, page: Page, shadowed: set[str]) -> str:
    """Link the manual's pages, dotted names, and the bare names of this page's other entries."""

    def link(match: re.Match[str]) -> str:
        name, urls = match[1], find_urls()
        if "." in name:
            url = urls.get(name) or urls.get(f"pb.{name}", "")
        else:
            url = urls.get(f"{page.prefix}.{name}", "")
            url = url if url.startswith(page.file) and name not in shadowed else ""
        return f"[{match[0]}]({url.removeprefix(page.file)})" if url else match[0]

    text = re.sub(r"\]\((?=[\w-]+\.md)", "](../", text)  # a docstring's own links start at docs/
    text = re.sub(r"`([^`]+)`", link, text)
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[docs/\1](../\1)", text)


def format_item(item: str) -> str:
    """`a, b: text` of a section, with its continuation lines."""
    names, text = " ".join(item.split()).split(": ", 1)
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {text}"


def format_doc(text: str, page: Page, shadowed: set[str]) -> Iterator[str]:
    """The blocks of a docstring, as Markdown."""
    for block in text.split("\n\n"):
        header, _, body = block.partition("\n")
        if block.startswith(">>> "):
            yield f"```pycon\n{block}\n```"
            continue
        if header in SECTIONS:
            items = re.split(r"\n(?! )", textwrap.dedent(body))
            block = f"**{SECTIONS[header]}**\n\n" + "\n".join(map(format_item, items))
        elif header == "Returns:":
            block = f"**Returns**\n\n{textwrap.dedent(body)}"
        yield add_links(block, page, shadowed)


def list_members(kind: type) -> Iterator[tuple[str, Any, list[inspect.Parameter] | None]]:
    """Its methods and properties, unless a public base class already says the same of them."""
    shown = [base for base in bases(kind) if base in find_homes()]
    for name, member in inspect.getmembers_static(kind):
        f = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        is_public = name[0] != "_" or name == "__call__"
        if not is_public or not (inspect.isfunction(f) or isinstance(f, property)):
            continue
        inherited = [inspect.getattr_static(base, name) for base in shown if hasattr(base, name)]
        is_optional = inherited or name == "__call__"  # any other must have a docstring
        if not is_optional or f.__doc__ not in (None, *(x.__doc__ for x in inherited)):
            is_bound = not isinstance(member, staticmethod)
            yield name, f, None if isinstance(f, property) else list_parameters(f, is_bound)


def format_members(entry: Entry, page: Page, shadowed: set[str]) -> Iterator[str]:
    """A list of those that one line describes, and then a section for each of the others."""
    lines, functions, sections = [], [], []
    for name, f, parameters in list_members(entry.thing):
        call, doc = name if parameters is None else format_call(name, parameters), read_doc(f)
        blocks = list(format_doc(doc, page, shadowed | {p.name for p in parameters or ()}))
        if url := f in find_homes() and find_urls().get(f"pb.{name}"):
            functions.append(f"[`{name}`]({url})")
        elif "\n" in doc:
            sections.append(f"### `{entry.names[0]}.{name}`")
            sections += blocks if parameters is None else [fence(call), *blocks]
        else:
            lines.append(f"- `{call}`: {blocks[0]}")
    if lines:
        yield "**Methods and properties**\n\n" + "\n".join(lines)
    if functions:
        yield f"These functions are methods too: {', '.join(functions)}."
    yield from sections


def format_entry(entry: Entry, page: Page) -> Iterator[str]:
    thing, (name, *aliases) = entry.thing, (f"{page.prefix}.{x}" for x in entry.names)
    yield f"## {entry.title}"
    home, original = find_homes()[thing]
    if not thing.__module__.startswith("pullback"):
        yield f"The same as `{thing.__module__}.{thing.__name__}`."
        return
    if home is not page:
        yield add_links(f"The same as `{home.prefix}.{original.names[0]}`.", page, set())
        return
    is_class = inspect.isclass(thing)
    parameters = list_parameters(thing.__init__ if is_class else thing, is_class)
    if thing is not pb.Tensor and not (is_class and thing.__init__ is object.__init__):
        yield fence(format_call(name, parameters))
    shadowed = {entry.names[0], *(p.name for p in parameters), *(dir(thing) if is_class else ())}
    yield from format_doc(read_doc(thing), page, shadowed)
    if aliases:
        yield f"Also called {', '.join(f'`{alias}`' for alias in aliases)}."
    if is_class:
        yield from format_members(entry, page, shadowed)


def format_page(page: Page) -> Iterator[str]:
    yield f"# {page.title}"
    yield from format_doc(page.text, page, set())
    if page.constants:
        yield f"Constants: {', '.join(f'`{page.prefix}.{name}`' for name in page.constants)}."
    if len(page.entries) > 3:
        yield " ·\n".join(f"[`{entry.names[0]}`](#{entry.anchor})" for entry in page.entries)
    for entry in page.entries:
        yield from format_entry(entry, page)


def first_sentence(text: str) -> str:
    return re.split(r"\.(?:\s|$)", text)[0]


def format_index() -> Iterator[str]:
    yield INTRODUCTION
    for title, is_top in (("The top level", True), ("Modules", False)):
        pages = [page for page in list_pages() if (page.prefix == "pb") == is_top]
        rows = (f"| [{x.title}]({x.file}) | {first_sentence(x.text)}. |" for x in pages)
        yield f"## {title}"
        yield "\n".join(["| Page | Contents |", "|---|---|", *rows])


def reference() -> dict[str, str]:
    """The text of each file."""
    files = {"index.md": format_index()} | {page.file: format_page(page) for page in list_pages()}
    return {file: "\n\n".join(blocks) + "\n" for file, blocks in files.items()}


if __name__ == "__main__":
    files = reference()
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        path.unlink()
    for file, text in files.items():
        (FOLDER / file).write_text(text, "utf-8", newline="\n")
