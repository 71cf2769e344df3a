"""The examples in docstrings and in the manual run, and the table of devices is up to date."""

import doctest
import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = [p for p in sorted(ROOT.glob("src/**/*.py")) if ">>> " in p.read_text("utf-8")]
# The reference, in docs/api, only repeats the docstrings.
PAGES = [
    p
    for p in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if ">>> " in p.read_text("utf-8")
]


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def run(tests):
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for test in tests:
        runner.run(test, out=report.append)
    assert runner.tries
    if runner.failures:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.parametrize("path", SOURCES, ids=name_of)
def test_docstrings(path, doctest_namespace):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    module = importlib.import_module(name.removesuffix(".__init__"))
    # A public function gives its package as its module, so doctest looks for it only there.
    exported = [
        f
        for f in vars(module).values()
        if inspect.isfunction(f)
        and f.__module__ != module.__name__
        and Path(inspect.getfile(inspect.unwrap(f))) == Path(module.__file__)
    ]
    find = doctest.DocTestFinder().find
    tests = [test for x in (module, *exported) for test in find(x, globs=doctest_namespace)]
    assert sum(len(test.examples) for test in tests) == path.read_text("utf-8").count(">>> ")
    run(tests)


@pytest.mark.parametrize("path", PAGES, ids=name_of)
def test_page(path, doctest_namespace):
    text = re.sub(r"(?m)^ *```.*$", "", path.read_text("utf-8"))  # a fence ends an example
    run([doctest.DocTestParser().get_doctest(text, doctest_namespace, path.name, str(path), 0)])


def test_the_table_of_devices_is_up_to_date():
    pytest.importorskip("cuda.bindings")
    script = runpy.run_path(str(ROOT / "docs/make_devices.py"))
    if script["PAGE"].read_text("utf-8") != script["page"]():
        pytest.fail("docs/devices.md is stale: run `make docs`")
