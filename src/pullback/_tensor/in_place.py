"""Running a program in the memory of its inputs, so that no failure or Ctrl-C loses one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pullback._ir.node import DATA, Leaf, Node
from pullback._runtime.transaction import Transaction
from pullback._support.dtypes import Array

# Data whose memory an unfinished call was overwriting. Its parameter is a function that brings the
# node back to a whole value, or raises.
UNFINISHED = Leaf("unfinished")

Commit = Callable[[list[Array]], None]


def run_in_place(
    run: Callable[[Any], list[Array]],
    transaction: Transaction,
    nodes: Sequence[Node],
    commit: Commit,
) -> list[Array]:
    """`commit(run(transaction))`, where `nodes` are the inputs. `commit` may be called twice.

    If that raises, the inputs get their old values back. Only where those are gone does an
    interrupted call go on to its end, when one of them is next read.
    """
    try:
        if (results := transaction.results) is None:
            results = transaction.results = run(transaction)
        commit(results)
        return results
    except BaseException as error:
        _recover(transaction, nodes, commit, error)
        raise


def _recover(
    transaction: Transaction, nodes: Sequence[Node], commit: Commit, error: BaseException
) -> None:
    if transaction.results is not None:
        return commit(transaction.results)
    unsaved, progress = transaction.unsaved(), transaction.progress
    if unsaved and progress and progress.can_resume(error):
        for index, _ in transaction.protection.reuse:
            _suspend(nodes[index], partial(_finish, progress.resume, transaction, nodes, commit))
        return None
    for index, array in transaction.roll_back().items():
        nodes[index].value = array
    for index in unsaved:
        _suspend(nodes[index], partial(_report_loss, f"{type(error).__name__}: {error}"))
    return None


def _suspend(node: Node, resolve: Callable[[], None]) -> None:
    node.op, node.params, node.value = UNFINISHED, (resolve,), None


def _finish(
    resume: Callable[[], list[Array]],
    transaction: Transaction,
    nodes: Sequence[Node],
    commit: Commit,
) -> None:
    for index, _ in transaction.protection.reuse:
        nodes[index].op, nodes[index].params, nodes[index].value = DATA, (), transaction[index]
    run_in_place(lambda _: resume(), transaction, nodes, commit)


def _report_loss(cause: str) -> None:
    raise RuntimeError(
        f"this tensor's value is lost: a compiled loop failed while it was updating the tensor in "
        f"place ({cause})\nAssign it a new value. To keep the old one next time, hold a copy of it "
        "during the call."
    )
