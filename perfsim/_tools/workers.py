"""Spreading work over local processes."""

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from hwspecs.support.errors import InputError
from hwspecs.support.ledger import files_read, note_input
from perfsim._model.compiling import prefer_compiled
from perfsim._tools import interrupts

Job = TypeVar("Job")
Answer = TypeVar("Answer")

MAX_JOBS = 512
# A forked worker has all that this process has loaded. Other systems' libraries do not survive a fork.
_CAN_COPY = sys.platform == "linux"
# A fresh worker takes a second or two to start, so a short task is over sooner without one.
_WORTH_WORKERS_S = 0.5 if _CAN_COPY else 2.0
_TRIAL_S = 0.2
_BATCH_S = 0.1


def job_count(jobs: int | None) -> int:
    """`jobs`, or by default all the cores that this process may use."""
    if jobs is None:
        import loky

        return int(loky.cpu_count())
    if not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"jobs is {jobs}, but should be 1 to {MAX_JOBS}. Leave it out to use every core.")
    return jobs


@contextmanager
def pool(workers: int, set_up: Callable[[], None] | None = None, *, copies: bool = False) -> Iterator[Any]:
    """An executor whose workers end with it, on an error or an interrupt too.

    loky replaces a worker that has grown large, so whatever one must keep comes from `set_up`, which each runs first.
    With `copies`, the workers are forks of this process.
    """
    from multiprocessing import get_context, resource_tracker

    import loky

    # It takes that for a leak, but one large call is enough, and no work is lost.
    warnings.filterwarnings("ignore", "A worker was restarted", module="loky")
    single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    if os.name == "posix":
        resource_tracker.ensure_running()  # starting it would undo the hold below
    with interrupts.held():
        executor = loky.ProcessPoolExecutor(
            workers,
            context=get_context("fork") if copies else None,
            initializer=_start,
            initargs=(os.getpid(), set_up),
            env=single_threaded,
        )
    try:
        with interrupts.held():  # Ctrl-C must not reach a worker that is still starting
            executor.submit(int)
        yield executor
    except BrokenExecutor:
        raise InputError(
            "A worker process died, perhaps out of memory, or ended by a kernel's code. Run it again with --jobs 1."
        ) from None
    finally:
        with interrupts.held():
            executor.shutdown(wait=True, kill_workers=True)


class Crew(ExitStack):
    """Does one list of tasks after another: in this process at first, and with workers once they are worth starting."""

    def __init__(self, jobs: int | None) -> None:
        super().__init__()
        self._asked, self._workers = jobs is not None, job_count(jobs)
        self._executor: Any = None
        self._done, self._spent = 0, 0.0

    def each(self, work: Callable[[Job], Answer], tasks: Sequence[Job]) -> Iterator[tuple[int, Answer]]:
        """Yield each task's index and answer as it finishes."""
        for index, task in enumerate(tasks):
            if len(tasks) - index > 1 and self._wants_workers(len(tasks) - index):
                yield from self._share(work, tasks, index)
                return
            start = time.perf_counter()
            answer = work(task)
            interrupts.check()
            self._done, self._spent = self._done + 1, self._spent + time.perf_counter() - start
            yield index, answer

    def in_order(
        self, work: Callable[[Job], Answer], tasks: Sequence[Job], progress: Callable[[int, int], None] | None = None
    ) -> list[Answer]:
        """Every task's answer."""
        answers = {}
        for index, answer in self.each(work, tasks):
            answers[index] = answer
            if progress:
                progress(len(answers), len(tasks))
        return [answers[index] for index in range(len(tasks))]

    def _wants_workers(self, left: int) -> bool:
        long = self._spent > _TRIAL_S and self._spent * (1 + left / self._done) > _WORTH_WORKERS_S
        return self._workers > 1 and (self._asked or long)

    def _share(self, work: Callable[[Job], Answer], tasks: Sequence[Job], done: int) -> Iterator[tuple[int, Answer]]:
        if self._executor is None:
            self._workers = min(self._workers, len(tasks) - done)
            self._executor = self.enter_context(pool(self._workers, prefer_compiled, copies=_CAN_COPY))
        running: dict[Future[tuple[list[Answer], float, set[Path]]], int] = {}
        size = 1
        while running or done < len(tasks):
            while done < len(tasks) and len(running) < 2 * self._workers:
                batch = tasks[done : done + max(1, min(size, (len(tasks) - done) // (4 * self._workers)))]
                running[self._executor.submit(_batch, work, batch)] = done
                done += len(batch)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                answers, seconds, inputs = future.result()
                interrupts.check()
                for file in inputs:
                    note_input(file)
                size = min(2 * size, int(_BATCH_S * len(answers) / max(seconds, 1e-6)) + 1)
                yield from enumerate(answers, running.pop(future))


def each(
    work: Callable[[Job], Answer], tasks: Sequence[Job], jobs: int | None = None
) -> Generator[tuple[int, Answer], None, None]:
    """`Crew.each`, for one list of tasks."""
    with Crew(jobs) as crew:
        yield from crew.each(work, tasks)


def _batch(work: Callable[[Job], Answer], tasks: Sequence[Job]) -> tuple[list[Answer], float, set[Path]]:
    start = time.perf_counter()
    with files_read() as inputs:
        return [work(task) for task in tasks], time.perf_counter() - start, inputs


def _start(parent: int, set_up: Callable[[], None] | None) -> None:
    _obey(parent)
    if set_up:
        set_up()


def _obey(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.3)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
