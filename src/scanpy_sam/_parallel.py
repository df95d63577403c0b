"""Compiled kernels, and the threads that run them.

Kernels are serial and release the GIL; a pool runs them over chunks whose bounds never depend on the number of
threads. BLAS is limited to one thread meanwhile. So results are the same on any number of cores, ``n_jobs`` bounds
everything at once, and calls from several threads are safe, which Numba's own ``parallel=True`` does not promise.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, ContextVar
from functools import cache, partial
from numbers import Integral
from typing import Any, TypeVar

import joblib
import numba
import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")

# Pool threads start with an empty context, so nested parallel calls run serially.
_pool: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("pool", default=None)


def compile_kernel(
    function: Callable[..., Any] | None = None, /, *, fastmath: bool = False, inline: bool = False
) -> Any:
    """Compile a function on first use, without the GIL, and keep the result on disk.

    ``fastmath`` lets sums be reordered and so vectorised; NaN and infinity keep their meaning.
    """
    if function is None:
        return partial(compile_kernel, fastmath=fastmath, inline=inline)
    compiler = partial(
        numba.njit,
        nogil=True,
        error_model="numpy",
        fastmath={"reassoc", "contract", "arcp", "nsz"} if fastmath else False,
        inline="always" if inline else "never",
    )
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # neither the installation nor the user's cache directory is writable
        return compiler()(function)


class _SerialBlas:
    """Limit BLAS, a process-wide setting, to one thread until the last concurrent call ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_active_calls = 0
        self._limiter: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_active_calls:
                with _release_blas_control_on_exit():
                    self._limiter = _get_blas_controller().limit(limits=1)
            self._n_active_calls += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_active_calls -= 1
            if not self._n_active_calls:
                with _release_blas_control_on_exit():
                    self._limiter.restore_original_limits()


def _release_blas_control_on_exit() -> AbstractContextManager[Any]:
    """Return a context after which any thread may change the OpenBLAS limit again.

    From threadpoolctl 3.8, the thread that sets the limit controls it, and other threads' changes are ignored until
    that thread leaves its outermost ``with limit()`` block. The last concurrent call may end on any thread, so each
    change is wrapped in a block that selects no library: it restores nothing, and releases the control.
    """
    return _get_blas_controller().select(user_api=[]).limit()


@cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy ships a BLAS of its own, which must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")


_serial_blas = _SerialBlas()


def _count_available_cores() -> int:
    """The cores that this process may use: its affinity and CPU quota, and the limits that job schedulers set."""
    # OMP_NUM_THREADS may list one number for each level of nesting.
    texts = [os.environ.get(name, "").partition(",")[0].strip() for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS")]
    return min([int(joblib.cpu_count()), *(int(text) for text in texts if text.isdecimal() and int(text))])


def _resolve_thread_count(n_jobs: int | None) -> int:
    cores = _count_available_cores()
    if n_jobs is None:
        return cores
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a positive integer, or None or -1 for every core; got {n_jobs!r}.")
    return int(n_jobs) if n_jobs > 0 else max(1, cores + 1 + int(n_jobs))


@contextmanager
def limit_threads(n_jobs: int | None = None) -> Iterator[None]:
    """Let :func:`map_parallel` and :func:`map_slices` use ``n_jobs`` threads. ``None`` keeps an outer limit."""
    if n_jobs is None and _pool.get() is not None:
        yield
        return
    count = _resolve_thread_count(n_jobs)
    with _serial_blas, ThreadPoolExecutor(count, thread_name_prefix="scanpy_sam") as pool:
        token = _pool.set((pool, count))
        try:
            yield
        finally:
            _pool.reset(token)


def get_thread_count() -> int:
    """The current limit, for libraries that take an ``n_jobs`` argument."""
    state = _pool.get()
    return 1 if state is None else state[1]


def imap_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield ``function(item)`` in order, computing only a few results ahead."""
    state = _pool.get()
    if state is None or state[1] == 1:
        yield from map(function, items)
        return
    pool, count = state
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_parallel(function: Callable[[T], R], items: Iterable[T], *, label: str | None = None) -> list[R]:
    """Return ``[function(item) for item in items]``, computed on the pool. A ``label`` adds a progress bar."""
    items = list(items)
    state = _pool.get()
    if len(items) == 1:
        return [function(items[0])]
    if label:
        return list(show_progress(imap_parallel(function, items), label, total=len(items)))
    # Waking a thread for each item costs as much as a small item does, so all threads, this one too, share a queue.
    results: list[Any] = [None] * len(items)
    pending = list(range(len(items)))
    queue = iter(pending)

    def run_worker() -> None:
        try:
            for i in queue:
                results[i] = function(items[i])
        finally:
            pending.clear()  # after an error, this ends the other threads' loops

    futures = [state[0].submit(run_worker) for _ in range(state[1] - 1)] if state else []
    Context().run(run_worker)
    for future in futures:
        if not future.cancel():
            future.result()
    return results


def split_range(n: int, size: int) -> list[slice]:
    """Cut ``range(n)`` into near-equal slices of at most ``size``."""
    count = max(1, -(-n // max(1, size)))
    return [slice(n * i // count, n * (i + 1) // count) for i in range(count)]


def map_slices(function: Callable[[slice], R], n: int, size: int, *, label: str | None = None) -> list[R]:
    """Call ``function`` on :func:`split_range` of ``range(n)``, on the pool."""
    return map_parallel(function, split_range(n, size), label=label)


def multiply_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` for matrices, on the pool."""
    (rows, inner), columns = a.shape, b.shape[1]
    if rows * inner * columns < 2e7:
        return a @ b
    if inner > 4 * rows and rows < 512:
        return np.sum(map_slices(lambda s: a[:, s] @ b[s], inner, max(512, inner // 16 + 1)), axis=0)
    out = np.empty((rows, columns), np.result_type(a, b))
    map_slices(lambda s: np.matmul(a[s], b, out=out[s]), rows, min(1024, max(128, rows // 8 + 1)))
    return out


def show_progress(items: Iterable[T], label: str, *, total: int | None = None) -> Iterable[T]:
    """Show a progress bar once the work has taken three seconds."""
    return tqdm(items, desc=label, total=total, delay=3, leave=False)
