"""Runs jobs in processes of their own, so that a kernel may crash or hang.

A job is a sequence of named steps. When its process dies in one, that step has failed, and the
job starts again in a new process, which knows what has already happened.
"""

import fcntl
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.devices import Cuda


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: str = ""
    #: Whether the step took its process with it.
    fatal: bool = False


class Worker:
    """A job's view of its supervisor."""

    def __init__(self, pipe: Connection, lock: Path, earlier: dict[str, Outcome]) -> None:
        self._pipe = pipe
        self._lock = lock
        self.earlier = earlier
        with lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            self.device = Cuda()

    def step(
        self, name: str, action: Callable[[], Any], seconds: float, *, alone: bool = False
    ) -> bool:
        """Reports what `action` returns. `alone` keeps all other steps off the GPU."""
        if name in self.earlier and self.earlier[name].error:
            return False
        with self._lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            self._pipe.send((name, seconds))
            try:
                outcome = Outcome(action())
                self.device.synchronize()
            except Exception as error:
                message = " ".join(str(error).split()) or type(error).__name__
                outcome = Outcome(error=message, fatal=not self._is_healthy())
            self._pipe.send((name, outcome))
        if outcome.fatal:
            os._exit(1)
        return not outcome.error

    def _is_healthy(self) -> bool:
        """After a fault in a kernel, every call on the context fails."""
        try:
            self.device.synchronize()
        except OSError:
            return False
        return True


Job = Callable[[Worker], None]


def _work(job: Job, pipe: Connection, lock: Path, earlier: dict[str, Outcome]) -> None:
    job(Worker(pipe, lock, earlier))
    os._exit(0)  # PyTorch takes seconds to tear down


def _watch(pipe: Connection, outcomes: dict[str, Outcome], deadline: float) -> tuple[str, bool]:
    """Returns the step that the process stopped in, if any, and whether its time ran out."""
    running, limit = "", deadline
    while pipe.poll(max(0, min(limit, deadline) - time.monotonic())):
        try:
            name, news = pipe.recv()
        except EOFError:
            return running, False
        if isinstance(news, Outcome):
            outcomes[name] = news
            running, limit = "", deadline
        else:
            running, limit = name, time.monotonic() + news
    return running, True


def supervise(job: Job, lock: Path, deadline: float) -> dict[str, Outcome]:
    """Steps that the deadline cuts off, or that are never reached, have no outcome."""
    outcomes: dict[str, Outcome] = {}
    context = multiprocessing.get_context("spawn")
    while time.monotonic() < deadline:
        casualties = sum(outcome.fatal for outcome in outcomes.values())
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(job, theirs, lock, outcomes))
        process.start()
        theirs.close()
        step, timed_out = _watch(ours, outcomes, deadline)
        if timed_out:
            process.kill()
        process.join(10)
        if time.monotonic() >= deadline:
            return outcomes
        if step:
            error = "hung" if timed_out else f"crashed with status {process.exitcode}"
            outcomes[step] = Outcome(error=error, fatal=True)
        if casualties == sum(outcome.fatal for outcome in outcomes.values()):
            break
    return outcomes
