"""Loading batches in other processes."""

import io
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn

import numpy as np

import pullback as pb
from pullback._support.options import options
from pullback.data._jobs import Job, Loaded, ThisProcess, WorkerInfo
from pullback.data._seeding import seed_globals
from pullback.random._streams import derive

EXIT_SECONDS = 5  # for a worker that has finished to flush its output and leave
CHUNK_BYTES = 1 << 18  # a connection reads one long message far slower than its parts


class Worker(NamedTuple):
    process: Any
    connection: Any


class Failure(NamedTuple):
    """An error in a worker. `pickled` is empty for one that cannot be rebuilt."""

    pickled: bytes
    text: str


class Workers:
    """One epoch's processes. They take turns, so the order does not depend on their timing."""

    def __init__(
        self,
        job: Job,
        dataset: Any,
        count: int,
        init: Callable[[int], Any] | None,
        context: Any,
        timeout: float,
    ) -> None:
        self._job, self._dataset, self._count, self._init = job, dataset, count, init
        if context is None:  # asking for the default context would bar `set_start_method`
            context = multiprocessing.get_start_method(allow_none=True)
            context = context or multiprocessing.get_all_start_methods()[0]
        self._context: Any = (
            multiprocessing.get_context(context) if isinstance(context, str) else context
        )
        self._timeout, self._owner = timeout or None, os.getpid()
        self._workers: list[Worker] = []

    def map(self, tasks: Iterator[Any], depth: int) -> Generator[Loaded, None, None]:
        """The result of each task, with about `depth` under way. Closing this ends the workers."""
        try:
            self._start()
            turns = deque[Worker]()

            def assign(worker: Worker) -> None:
                for task in islice(tasks, 1):
                    with suppress(OSError):  # a dead worker is reported when its turn comes
                        worker.connection.send(task)
                    turns.append(worker)

            for worker in self._workers * -(-depth // self._count):
                assign(worker)
            while turns:
                if (loaded := self._receive(worker := turns.popleft())) is not None:
                    assign(worker)
                    yield loaded
            self._finish()
        finally:
            self._kill()

    def _start(self) -> None:
        if forks := self._context.get_start_method() == "fork":
            self._job.find_copies()  # in a child, the search would copy every page of the heap
        settings = {"default_float": options.default_float, "compile": options.compile}
        assert self._job.origin
        for number in range(self._count):
            seed = derive(*self._job.origin, "worker", number) >> 32
            info = WorkerInfo(number, self._count, seed, self._dataset)
            ours, theirs = self._context.Pipe()
            arguments = theirs, self._job, info, self._init, forks, settings
            process = self._context.Process(
                target=_serve, args=arguments, name=f"pullback-data-{number}", daemon=True
            )
            self._workers.append(Worker(process, ours))
            with theirs:  # or the connection would outlive the worker
                process.start()

    def _receive(self, worker: Worker) -> Loaded | None:
        name = f"DataLoader: worker {self._workers.index(worker)}"
        if not (ready := wait([worker.connection, worker.process.sentinel], self._timeout)):
            raise TimeoutError(f"{name} gave no batch within {self._timeout} s")
        try:
            if worker.connection not in ready:
                raise EOFError
            message, *buffers = _read_parts(worker.connection)
        except (EOFError, OSError):
            worker.process.join(EXIT_SECONDS)
            raise RuntimeError(f"{name} {_describe_exit(worker.process.exitcode)}") from None
        result: Loaded | Failure | None = pickle.loads(message, buffers=buffers)
        if isinstance(result, Failure):
            _raise_again(name, result)
        return result

    def _finish(self) -> None:
        for worker in self._workers:
            with suppress(OSError):
                worker.connection.send(None)
        for worker in self._workers:
            worker.process.join(EXIT_SECONDS)

    def _kill(self) -> None:
        if os.getpid() != self._owner:  # a forked child has dropped its copy of the iterator
            return
        started = [worker.process for worker in self._workers if worker.process.pid]
        for process in started:
            process.kill()
        for process in started:
            process.join()
        for worker in self._workers:
            worker.connection.close()


def _describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited unexpectedly, with the status {code}"
    cause = f"{signal.strsignal(-code)}, signal {-code}"
    return f"died ({cause}). The system may be out of memory; num_workers=0 loads in this process."


def _raise_again(name: str, failure: Failure) -> NoReturn:
    if not failure.pickled:
        raise RuntimeError(f"{name} failed:\n{failure.text}")
    error = pickle.loads(failure.pickled)
    error.add_note(f"{name} raised this:\n{failure.text}")
    raise error


def _read_parts(connection: Any) -> list[Any]:
    parts = [np.empty(size, np.uint8) for size in connection.recv()]
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            connection.recv_bytes_into(part, start)
    return parts


# The rest runs in a worker.


def _serve(
    connection: Any,
    job: Job,
    info: WorkerInfo,
    init: Callable[[int], Any] | None,
    forked: bool,
    settings: dict[str, Any],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    outbox = queue.SimpleQueue[list[Any]]()
    threading.Thread(target=_send_all, args=(connection, outbox), daemon=True).start()
    threading.Thread(target=_follow_parent, daemon=True).start()
    pb.config(threads=1, device="cpu", **settings)
    if not forked:
        job.find_copies()
    job.worker, ThisProcess.worker = info.id, info
    pb.random.seed(info.seed)
    seed_globals(info.seed)
    ThisProcess.knows_share = ThisProcess.knows_seed = init is not None
    with suppress(EOFError, ConnectionError):
        while (task := connection.recv()) is not None:
            try:
                if init:
                    init(info.id)
                    init = None
                outbox.put(_encode(job.load(task)))
            except Exception as error:
                outbox.put(_encode(_describe_failure(error)))


def _follow_parent() -> None:
    """Leave once the parent has been killed. Its other children may keep the sentinel open."""
    parent, started_by = multiprocessing.parent_process(), os.getppid()
    assert parent
    while not wait([parent.sentinel], 1) and os.getppid() == started_by:
        pass
    os._exit(1)


def _send_all(connection: Any, outbox: "queue.SimpleQueue[list[Any]]") -> None:
    """On a thread, so that the next batch loads while this one waits to be read."""
    with suppress(OSError):
        while True:
            parts = outbox.get()
            connection.send(list(map(len, parts)))
            for part in parts:
                for start in range(0, len(part), CHUNK_BYTES):
                    connection.send_bytes(part[start : start + CHUNK_BYTES])


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A tensor arrives as the loader's own batches do: off the tape, and with no device."""
        if type(obj) is pb.Tensor:
            return _rebuild_tensor, (np.asarray(obj.detach()),)
        return NotImplemented


def _rebuild_tensor(array: Any) -> pb.Tensor:
    return pb.asarray(array)


def _encode(result: Any) -> list[Any]:
    """A pickle and its arrays. They are copied, since a data set may use its buffers again."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(result)
    return [file.getbuffer(), *(memoryview(bytes(x.raw())) for x in buffers)]


def _describe_failure(error: Exception) -> Failure:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        same = str(pickle.loads(pickled := pickle.dumps(error))) == str(error)
    except Exception:
        same = False
    return Failure(pickled if same else b"", text)
