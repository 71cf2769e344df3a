import os
import signal
import tempfile
import zlib
from collections import defaultdict

import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=int, default=1, metavar="N", help="run one in N of each file's tests"
    )


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    """Tests are chosen by a hash of their names, so that a new one hardly changes the sample."""
    step, files = config.getoption("sample"), defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        files[item.path].append(item)
    dropped = {item for own in files.values() for item in own[-(-len(own) // step) :]}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_configure(config):
    # Before pullback is imported. Workers and subprocesses inherit the variable.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="pullback-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["PULLBACK_CACHE_DIR"] = cache.name
        os.environ["PULLBACK_TEST_VERIFY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _names_for_examples(doctest_namespace):
    import pullback as pb
    from pullback import nn, optim

    doctest_namespace.update(pb=pb, np=np, nn=nn, optim=optim)


@pytest.fixture(params=["never", "always"])
def tier(request):
    """Run the test twice: on the NumPy reference, and with every graph compiled."""
    import pullback as pb

    with pb.config(compile=request.param):
        yield request.param


@pytest.fixture
def ctrl_c():
    """A job that a shell starts in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
