"""What differs between operating systems, apart from `forking`."""

import contextlib
import mmap
import os
import stat
import sys


def usable_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())  # a container's share; "max" is no limit
        cores = min(cores, -(-quota // period))
    return cores


def core_numbers() -> list[int]:
    """The cores that this process is bound to, where the system says."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def default_cache_dir() -> str:
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.join(os.path.expanduser(base), "pullback")


def level_two_cache_bytes() -> int:
    """The size of one core's L2 cache, or a modest guess where the system does not say."""
    path = "/sys/devices/system/cpu/cpu0/cache/index2/size"
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        return int(file.read().strip().removesuffix("K")) * 1024
    return 512 * 1024


def enable_amx() -> bool:
    """Ask to use x86's matrix registers, which Linux only allows a process that has asked."""
    if sys.platform != "linux":
        return False
    import ctypes

    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def map_pages(size: int) -> mmap.mmap:
    """Fresh memory that a forked child does not share, on huge pages where there are any."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def yield_function() -> int:
    """The address of the C function that yields the CPU to another thread."""
    import ctypes

    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def sync_folder(folder: os.PathLike[str]) -> None:
    """Make a renaming in `folder` outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):  # Windows opens no folders, and some shares sync none
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_own(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user and root can change a file or folder.

    On Linux, the group's bits also show what an access list grants. Windows has only such lists,
    which are not examined.
    """
    if sys.platform == "win32":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def open_private(path: str, flags: int) -> int:
    """An opener for `open`. It follows no link, waits for no pipe, and makes private files."""
    if sys.platform != "win32":
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags, 0o600)


def may_write(path: os.PathLike[str]) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def copy_access(old: os.PathLike[str], new: os.PathLike[str]) -> None:
    """Give `new` the mode and access list of `old`, and its owner and group if that is allowed."""
    import shutil  # which is slow to import

    status = os.stat(old)
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    shutil.copystat(old, new)
    os.utime(new)  # the times were copied too
    if os.stat(new).st_gid != status.st_gid:  # another group gets no more than everyone had
        os.chmod(new, status.st_mode & (0o707 | (status.st_mode & 0o007) << 3))


def try_lock(descriptor: int) -> bool:
    """Lock an open file until it is closed or this process ends. False if another process has it.

    A forked child does not inherit the lock. A file system without locks never refuses.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)  # EAGAIN or EACCES
    return True


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())
