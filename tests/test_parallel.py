"""The BLAS thread limit across overlapping calls."""

import threading
from concurrent.futures import ThreadPoolExecutor

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS)
import threadpoolctl

from scanpy_sam._parallel import limit_threads


def get_blas_limits():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


def get_limits_inside_call():
    with limit_threads():
        return get_blas_limits()


def test_blas_is_restored_when_another_thread_ends_the_last_call():
    before = get_blas_limits()
    entered, first_ended = threading.Event(), threading.Event()

    def run_second_call():
        with limit_threads():
            entered.set()
            assert first_ended.wait(timeout=60)
            return get_blas_limits()

    with ThreadPoolExecutor(1) as pool:
        with limit_threads():
            second = pool.submit(run_second_call)
            assert entered.wait(timeout=60)
        first_ended.set()
        assert second.result() == {1}
        assert get_blas_limits() == before


def test_a_later_call_from_another_thread_limits_blas():
    assert get_limits_inside_call() == {1}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_limits_inside_call).result() == {1}


def test_an_enclosing_user_limit_is_restored():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = get_blas_limits()
        assert get_limits_inside_call() == {1}
        assert get_blas_limits() == before
