"""The thread pool, on every system. `test_faults.py` has the cases that need POSIX."""

from faults import together

import pullback as pb


def test_threads_share_the_pool():
    f = pb.jit(lambda x: pb.sum(x @ x))

    def calls(value):
        return [f(pb.full((200, 200), float(value), dtype=pb.float64)).item() for _ in range(20)]

    with pb.config(threads=4):
        assert together(calls, 4) == [[200.0**3 * v * v] * 20 for v in range(4)]
