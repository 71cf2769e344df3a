"""The disk cache is private, and nothing that others control is read from it."""

import os

import pytest
from faults import compilations, files_in, in_a_new_process, load_the_compiler

from pullback._support import disk_cache


def modes(folder):
    return folder.stat().st_mode & 0o7777, {x.stat().st_mode & 0o777 for x in files_in(folder)}


@in_a_new_process
def test_the_cache_is_private_and_trusts_nothing_that_others_could_write(tmp_path):
    load_the_compiler()
    os.umask(0o002)
    cold = compilations(folder := tmp_path / "cache")
    assert modes(folder) == (0o700, {0o600})
    folder.chmod(0o775)
    assert [compilations(folder), compilations(folder)] == [cold, 0]
    assert modes(folder) == (0o700, {0o600})
    for path in files_in(folder):
        path.chmod(0o664)
    assert [compilations(folder), compilations(folder)] == [cold, 0]


@pytest.mark.skipif(os.name != "posix", reason="uses modes and links")
@pytest.mark.parametrize("fault", ["shared", "sticky", "their folder", "their file", "link"])
def test_what_others_control_is_not_read(tmp_path, fault):
    disk_cache.write(path := tmp_path / f"a{disk_cache.SUFFIX}", b"code")
    assert disk_cache.read(path) == b"code"
    if fault == "shared":
        (tmp_path / "notes.txt").touch()
        tmp_path.chmod(0o775)
    elif fault == "sticky":
        tmp_path.chmod(0o1777)
    elif fault == "link":
        path.symlink_to(path.rename(tmp_path / "elsewhere"))
    elif os.geteuid() == 0:
        os.chown(path if fault == "their file" else tmp_path, 65534, -1)
    else:
        pytest.skip("only root can give a file away")
    before = modes(tmp_path)
    assert disk_cache.read(path) is None
    disk_cache.write(path, b"new")
    assert disk_cache.read(path) == (b"new" if fault in ("their file", "link") else None)
    assert modes(tmp_path) == before
