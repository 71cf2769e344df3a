"""The API reference is current, its links lead somewhere, and its main entries have examples."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import pullback as pb

FOLDER = Path(__file__).parent.parent / "docs/api"

# The pages whose names are not NumPy's or SciPy's. Of `nn`, the families' first members are listed.
MAIN_PAGES = "tensor transformations control compiling files options train optim data optimize"
MAIN_PAGES += " integrate metrics sparse testing"
MAIN_LAYERS = "Module Parameter Sequential Linear Embedding Conv1d ConvTranspose1d BatchNorm1d"
MAIN_LAYERS += " LayerNorm MultiheadAttention Transformer LSTM cross_entropy mse_loss dropout"
RESULTS_AND_VARIANTS = {"OptimizeResult", "OdeResult", "clip_grad_value_"}


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(FOLDER.with_name("make_api.py")))


@pytest.fixture(scope="module")
def written():
    return {path.name: path.read_text("utf-8") for path in FOLDER.glob("*.md")}


def test_it_is_up_to_date(script, written):
    fresh = script["reference"]()
    if stale := sorted(x for x in fresh | written if fresh.get(x) != written.get(x)):
        pytest.fail(f"{', '.join(stale)} in docs/api are stale: run `make docs`")


def test_links_lead_somewhere(written):
    def anchors(text):
        """Git hosts and MkDocs agree on these, unless two are alike."""
        titles = re.findall(r"(?m)^##+ (.*)", text)
        found = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert len(set(found)) == len(found)
        return found

    known = {name: anchors(text) for name, text in written.items()}
    for name, text in written.items():
        for file, anchor in re.findall(r"\]\(((?:\.\./)?[\w.-]+\.md|(?=#))#?([\w-]*)\)", text):
            assert (FOLDER / (file or name)).is_file(), f"{name} links to {file}"
            assert not anchor or anchor in known[file or name], f"{name} links to {file}#{anchor}"


def test_main_entry_points_have_examples(script):
    pages = {page.file.removesuffix(".md"): page for page in script["list_pages"]()}
    main = [entry.thing for name in MAIN_PAGES.split() for entry in pages[name].entries]
    main += [getattr(pb.nn, name) for name in MAIN_LAYERS.split()]
    assert {x.__name__ for x in main if ">>> " not in x.__doc__} == RESULTS_AND_VARIANTS


def test_documented_arguments_exist(script):
    things = [x for x in script["find_homes"]() if x.__module__.startswith("pullback")]
    things += [f for x in things if inspect.isclass(x) for _, f, _ in script["list_members"](x)]
    sections = {x: re.search(r"(?m)^Args:\n((?: .*\n?)+)", inspect.getdoc(x)) for x in things}
    assert sections[pb.grad]
    for thing, section in sections.items():
        if section:
            listed = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    (\S.*?):", section[1])))
            f = thing.__init__ if inspect.isclass(thing) else thing
            assert set(listed) <= set(inspect.signature(f).parameters), thing
