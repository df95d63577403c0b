"""A forked process that times the calls of one contender, and can be stopped when it takes too long.

The parent imports Scanpy and holds the cells, but computes nothing. So a worker's first call is as cold as a user's,
and no thread pool is forked.
"""

import ctypes
import gc
import multiprocessing
import sys
import time
from contextlib import suppress
from functools import cache
from statistics import median_low

import matplotlib.pyplot as plt
import psutil
from measure import measured
from numba.core import event

FORK = multiprocessing.get_context("fork")
#: A call is made up to this often, until it has taken this many seconds in all.
REPEATS, MIN_TOTAL_SECONDS = 5, 0.25
#: A first call of so many seconds that imports and compiles nothing counts as a later one too.
LONG = 2
#: The worker's messages before a result. The timeout holds while a call runs, except while Numba compiles.
COUNT, WAIT = "count", "wait"


class Worker:
    """`prepare(n_cells, storage)` returns the call to time; `load()`, the process that works, if that is another."""

    def __init__(self, prepare, load=lambda: None):
        self.pipe, other_end = FORK.Pipe()
        gc.freeze()  # so that collecting between calls is quick
        self.process = FORK.Process(target=_Timer(other_end, prepare, load).serve_requests, args=[self.pipe])
        self.process.start()
        other_end.close()

    def time_call(self, n_cells, storage, timeout, *, first=False):
        """A dictionary with "seconds" and "gb", or with "over" (the timeout) or "error", which end the worker."""
        self.pipe.send((n_cells, storage, first))
        message = WAIT
        try:
            while message in (COUNT, WAIT):
                message = (
                    self.pipe.recv() if self.pipe.poll(timeout if message == COUNT else None) else {"over": timeout}
                )
        except EOFError:
            message = {"error": "the process died"}
        if "seconds" not in message:
            self.stop_worker()
        return message

    def stop_worker(self):
        if self.process.is_alive():
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
        self.process.join()


class _Timer(event.Listener):
    """The worker's side."""

    def __init__(self, pipe, prepare, load):
        self.pipe, self.prepare, self.load = pipe, prepare, cache(load)
        self.running, self.depth, self.compiled = False, 0, []
        self.spare = {}

    def on_start(self, compilation):
        self.depth += 1
        self.compiled.append(compilation.data["dispatcher"])
        self.pipe.send(WAIT)

    def on_end(self, _):
        self.depth -= 1
        if self.running and not self.depth:
            self.pipe.send(COUNT)

    def serve_requests(self, parents_end):
        parents_end.close()  # so that the parent's death ends this process too
        event.register("numba:compile", self)
        while True:
            n_cells, storage, first = self.pipe.recv()
            try:
                result = (self.time_first_call if first else self.time_later_call)(n_cells, storage)
            except Exception as error:
                result = {"error": f"{type(error).__name__}: {error}"}
            self.pipe.send(result)

    def time_first_call(self, n_cells, storage):
        start = time.perf_counter()
        self.load()
        loading, n_modules = time.perf_counter() - start, len(sys.modules)
        result = self.time_single_call(n_cells, storage)
        if result["seconds"] > LONG and len(sys.modules) == n_modules and not self.compiled:
            self.spare[n_cells, storage] = result
        return result | {"loading": loading, "uncached": any(kernel.stats.cache_path for kernel in self.compiled)}

    def time_later_call(self, n_cells, storage):
        if (n_cells, storage) in self.spare:
            return self.spare[n_cells, storage]
        runs = [self.time_single_call(n_cells, storage)]
        if self.compiled:
            runs.clear()
        while len(runs) < REPEATS and sum(run["seconds"] for run in runs) < MIN_TOTAL_SECONDS:
            runs.append(self.time_single_call(n_cells, storage))
        return {"seconds": median_low(run["seconds"] for run in runs), "gb": max(run["gb"] for run in runs)}

    def time_single_call(self, n_cells, storage):
        call = self.prepare(n_cells, storage)

        def run_and_render():
            call()
            for number in plt.get_fignums():
                plt.figure(number).canvas.draw()

        gc.collect()
        with suppress(AttributeError):  # glibc keeps freed memory, whose reuse would not show as growth
            ctypes.CDLL(None).malloc_trim(0)
        self.running, self.compiled = True, []
        self.pipe.send(COUNT)
        seconds, gb = measured(run_and_render, self.load())
        self.running = False
        self.pipe.send(WAIT)
        plt.close("all")
        return {"seconds": seconds, "gb": gb}
