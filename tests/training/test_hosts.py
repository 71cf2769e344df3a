"""A job on two hosts: network namespaces with their own names, shared memory and files."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from test_processes import HERE, bits, train

import pullback as pb
from pullback.testing import assert_close

pytestmark = pytest.mark.slow
ADDRESSES = "10.0.0.1", "10.0.0.2"  # on a link that joins the two namespaces and nothing else


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


def wait_for_links(spaces):
    """Linux takes up to a second to mark a link as running, and MPI skips one that is not."""
    for _ in range(300):
        if all("state UP" in ip("-n", space, "link", "show", "eth0") for space in spaces):
            return
        time.sleep(0.1)
    raise TimeoutError("the link between the namespaces did not come up")


class Hosts:
    """Each sees its own one of `disks` at the path `work`."""

    def __init__(self, folder, spaces):
        self.spaces, self.work, self.ssh = spaces, folder / "work", folder / "ssh"
        self.disks = [folder / address for address in ADDRESSES]
        for path in (self.work, *self.disks):
            path.mkdir()
        cases = []
        for address, space, disk in zip(ADDRESSES, spaces, self.disks, strict=True):
            bind = shlex.join(["mount", "--bind", str(disk), str(self.work)])
            login = f'hostname {address} && mount -t tmpfs shm /dev/shm && {bind} && eval "$*"'
            enter = ["ip", "netns", "exec", space, "unshare", "--uts", "--ipc", "sh", "-c", login]
            cases.append(f'{address}) shift; exec {shlex.join(enter)} sh "$@";;')
        self.ssh.write_text('#!/bin/sh\nshift\ncase "$1" in\n' + "\n".join(cases) + "\nesac\n")
        self.ssh.chmod(0o755)

    def launch(self, *arguments, ranks=2):
        """`ssh -x HOST COMMAND` is how mpiexec starts a process on another host."""
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
        job = [mpiexec, "-launcher", "ssh", "-launcher-exec", self.ssh, "-n", ranks]
        job += ["-hosts", ",".join(ADDRESSES), sys.executable, *arguments]
        command = [self.ssh, "-x", ADDRESSES[0], "exec", shlex.join(map(str, job))]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    def run(self, *arguments, ranks=2):
        done = self.launch(*arguments, ranks=ranks)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def count_sent(self):
        (link,) = json.loads(ip("-n", self.spaces[0], "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]


@pytest.fixture
def hosts(tmp_path):
    first, second = spaces = [f"pullback-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        try:
            for space in spaces:
                ip("netns", "add", space)
                stack.callback(ip, "netns", "delete", space)
            ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs Linux, iproute2 and root: {getattr(error, 'stderr', error)}")
        for space, address in zip(spaces, ADDRESSES, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", space, "link", "set", link, "up")
        wait_for_links(spaces)
        yield Hosts(tmp_path, spaces)


def test_data_crosses_the_link_and_each_host_keeps_its_cores(hosts):
    code = """if True:
        import socket, pullback as pb
        from pullback._support.options import options
        before, rank = options.threads, pb.distributed.rank()
        total = pb.distributed.all_reduce(pb.full(1_000_000, rank + 1, dtype=pb.float32))
        assert pb.all(total == 3) and options.threads == before
        print(socket.gethostname())
    """
    output = hosts.run("-c", code)
    assert all(address in output for address in ADDRESSES)
    assert hosts.count_sent() > 4_000_000


def test_collectives(hosts):
    assert hosts.run(HERE / "collectives.py", ranks=3).count("is right") == 3


def test_hosts_with_no_common_files_train_and_resume_as_one_process_does(hosts, tmp_path):
    for epochs in (1, 3):
        hosts.run(HERE / "runner.py", hosts.work, "plain", epochs)
    first, second = (pb.load(x / f"rank{at}.safetensors") for at, x in enumerate(hosts.disks))
    assert bits(first) == bits(second)
    assert_close(first, train(tmp_path / "one", "plain", 3), rtol=1e-4, atol=1e-5)
    assert os.listdir(hosts.disks[1]) == ["rank1.safetensors"]


def test_a_rank_that_fails_ends_the_job_on_both(hosts):
    code = """if True:
        import pullback as pb
        1 / (pb.distributed.rank() - 1)
        pb.distributed.all_reduce(pb.ones(3))
    """
    done = hosts.launch("-c", code)
    assert done.returncode != 0 and "ZeroDivisionError" in done.stderr
