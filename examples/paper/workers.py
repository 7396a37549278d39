"""Train jobs in this process, or in one worker process for each core."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.queues import SimpleQueue

import jax

from examples.paper.training import Job, Run, train

Trainer = Callable[[list[Job]], Iterator[tuple[Job, Run]]]


def configure_jax() -> None:
    # Networks this small gain nothing from an accelerator, which workers cannot share.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)


def available_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@contextlib.contextmanager
def trainer(processes: int) -> Iterator[Trainer]:
    """A function that trains jobs and yields each with its run as it finishes."""
    if processes == 1:
        yield lambda jobs: map(_work, jobs)
        return
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive fork.
    unclaimed, cores = context.SimpleQueue(), available_cores()
    for worker in range(processes):
        unclaimed.put(cores[worker % len(cores)])
    with context.Pool(processes, _start_worker, (unclaimed,)) as pool:
        yield lambda jobs: pool.imap_unordered(_work, jobs)


def _start_worker(unclaimed: SimpleQueue) -> None:
    # On Ctrl-C the parent ends the pool.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "sched_setaffinity"):
        # XLA's threads cost more than they gain on arrays of this size.
        os.sched_setaffinity(0, {unclaimed.get()})
    configure_jax()


def _work(job: Job) -> tuple[Job, Run]:
    return job, train(job)
