"""Cleveland's robust local linear smoother, equal to R's ``lowess``.

A line is fitted at *anchors* about ``delta`` apart, and the rest is interpolated. The tricube weight is a polynomial
on each side of an anchor, so every anchor's sums follow from running sums of powers of x: an iteration costs one
pass over the points, not one for each anchor. The powers are taken about a *pivot* inside the anchor's window and
summed outwards from it, which keeps the cancellation to a few digits however skewed x is.
"""

from __future__ import annotations

import numpy as np

from .._parallel import compile_kernel

_N_POWERS = 12  # the tricube has degree 9, and a local line needs two more
_START, _ANCHOR, _STOP, _PIVOT = range(4)


class Lowess:
    """The smoother for one ``x``, ready for any number of responses, from any thread.

    ``span`` is the fraction of points in each window, and ``iterations`` the number of robustness iterations.
    Points closer than ``delta``, by default 1% of the range, are interpolated. All values must be finite.
    """

    def __init__(self, x: np.ndarray, *, span: float = 2 / 3, iterations: int = 3, delta: float | None = None) -> None:
        x = np.asarray(x, np.float64)
        if x.ndim != 1 or not x.size or not np.isfinite(x).all():
            raise ValueError("lowess needs a vector of at least one value, all finite.")
        # The order of ties shows only where a whole window is rejected as outliers, which takes few points.
        self._order = np.argsort(x, kind="stable" if x.size < 2000 else None)
        self._x = x[self._order]
        self._iterations = int(iterations)
        delta = 0.01 * (self._x[-1] - self._x[0]) if delta is None else float(delta)
        windows, self._radii = _locate_windows(self._x, min(x.size, max(2, int(span * x.size + 1e-7))), delta)
        self._cuts = np.unique(windows)
        self._windows = np.searchsorted(self._cuts, windows)

    def fit(self, y: np.ndarray) -> np.ndarray:
        """Fitted values in the order of ``x``, for one response or for each row of a matrix."""
        rows = np.require(np.atleast_2d(y), np.float64, ["C", "W"])
        if rows.ndim != 2 or rows.shape[1] != self._x.size:
            raise ValueError(f"lowess needs {self._x.size} values in each response; got shape {np.shape(y)}.")
        fitted = np.empty(rows.shape)
        _smooth_responses(self._x, self._order, self._cuts, self._windows, self._radii, self._iterations, rows, fitted)
        return fitted.reshape(np.shape(y))

    def compute_curve(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The knots of the piecewise-linear fit, with x strictly increasing, as :func:`numpy.interp` takes them."""
        anchors = self._cuts[self._windows[:, _ANCHOR]]
        return self._x[anchors], self.fit(y)[..., self._order[anchors]]


@compile_kernel
def _locate_windows(x: np.ndarray, size: int, delta: float) -> tuple[np.ndarray, np.ndarray]:
    """For each anchor, the indices of its first weighted point, itself, its end and its pivot; and its radius."""
    n = len(x)
    windows, radii = np.empty((n, 4), np.int64), np.empty(n)
    count = anchor = left = start = stop = 0
    pivot = -1
    while anchor < n:
        anchor_x = x[anchor]
        while left + size < n and anchor_x - x[left] > x[left + size] - anchor_x:
            left += 1
        radius = max(anchor_x - x[left], x[left + size - 1] - anchor_x)
        start, stop = left, max(stop, anchor + 1)
        while anchor_x - x[start] > 0.999 * radius:
            start += 1
        while stop < n and x[stop] - anchor_x <= 0.999 * radius:
            stop += 1
        while x[stop - 1] - anchor_x > 0.999 * radius:
            stop -= 1
        if pivot < left:
            pivot = left + size - 1
        windows[count, _START], windows[count, _ANCHOR] = min(start, anchor), anchor
        windows[count, _STOP], windows[count, _PIVOT] = stop, pivot
        radii[count] = radius
        count += 1
        after_ties = anchor + 1
        while after_ties < n and x[after_ties] == anchor_x:
            after_ties += 1
        anchor = after_ties
        while anchor + 1 < n and x[anchor + 1] <= anchor_x + delta:
            anchor += 1
    return windows[:count], radii[:count]


@compile_kernel(fastmath=True)
def _add_powers(x: np.ndarray, weights: np.ndarray, center: float, scale: float, sums: np.ndarray) -> None:
    """Add the weighted sums of the powers of ``(x - centre) * scale``. Plain variables let the loop vectorise."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = s11 = 0.0
    for i in range(len(x)):
        t = (x[i] - center) * scale
        t2 = t * t
        t3, t4 = t2 * t, t2 * t2
        w0 = weights[i]
        w4 = w0 * t4
        w8 = w4 * t4
        s0, s1, s2, s3 = s0 + w0, s1 + w0 * t, s2 + w0 * t2, s3 + w0 * t3
        s4, s5, s6, s7 = s4 + w4, s5 + w4 * t, s6 + w4 * t2, s7 + w4 * t3
        s8, s9, s10, s11 = s8 + w8, s9 + w8 * t, s10 + w8 * t2, s11 + w8 * t3
    for power, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11)):
        sums[power] += total


@compile_kernel
def _accumulate_powers(
    x: np.ndarray, terms: np.ndarray, cuts: np.ndarray, first: int, pivot: int, last: int, running: np.ndarray
) -> None:
    """Sum the powers from the pivot to each cut from ``first`` to ``last``; sums to the left count as negative."""
    center, scale = x[cuts[pivot]], 1 / (x[-1] - x[0])
    for row in range(2):
        for power in range(_N_POWERS):
            running[pivot, row, power] = 0.0
        for cut in range(pivot, last):
            for power in range(_N_POWERS):
                running[cut + 1, row, power] = running[cut, row, power]
            start, stop = cuts[cut], cuts[cut + 1]
            _add_powers(x[start:stop], terms[row, start:stop], center, scale, running[cut + 1, row])
        for cut in range(pivot - 1, first - 1, -1):
            for power in range(_N_POWERS):
                running[cut, row, power] = running[cut + 1, row, power]
            start, stop = cuts[cut], cuts[cut + 1]
            _add_powers(x[start:stop], terms[row, start:stop], center, scale, running[cut, row])
        for cut in range(first, pivot):
            for power in range(_N_POWERS):
                running[cut, row, power] = -running[cut, row, power]


@compile_kernel
def _compute_sums_from_powers(
    running: np.ndarray, window: np.ndarray, offset: float, scale_ratio: float, moments: np.ndarray, sums: np.ndarray
) -> None:
    """Fill ``sums[row, j]`` with the tricube-weighted sum of ``terms[row] * u**j``, u being distance over radius."""
    factor = 1.0
    for power in range(_N_POWERS):
        for row in range(2):
            middle = running[window[_ANCHOR], row, power]
            moments[power, row] = (middle - running[window[_START], row, power]) * factor
            moments[power, 2 + row] = (running[window[_STOP], row, power] - middle) * factor
        factor *= scale_ratio
    for lowest in range(1, _N_POWERS):  # the binomial theorem moves the origin from the pivot to the anchor
        for power in range(_N_POWERS - 1, lowest - 1, -1):
            for column in range(4):
                moments[power, column] -= offset * moments[power - 1, column]
    for row in range(2):
        for j in range(3):
            left = moments[j, row] + 3 * (moments[j + 6, row] + moments[j + 3, row]) + moments[j + 9, row]
            side = 2 + row
            right = moments[j, side] + 3 * (moments[j + 6, side] - moments[j + 3, side]) - moments[j + 9, side]
            sums[row, j] = left + right


@compile_kernel
def _compute_sums_from_points(
    x: np.ndarray, terms: np.ndarray, start: int, stop: int, anchor_x: float, radius: float, sums: np.ndarray
) -> None:
    """The same sums, point by point."""
    for row in range(2):
        s0 = s1 = s2 = 0.0
        for i in range(start, stop):
            u = (x[i] - anchor_x) / radius if radius > 0 else 0.0
            root = 1 - abs(u * u * u)
            term = terms[row, i] * root * root * root
            s0, s1, s2 = s0 + term, s1 + term * u, s2 + term * u * u
        sums[row, 0], sums[row, 1], sums[row, 2] = s0, s1, s2


@compile_kernel
def _fit_anchors(
    x: np.ndarray,
    y: np.ndarray,
    terms: np.ndarray,
    cuts: np.ndarray,
    windows: np.ndarray,
    radii: np.ndarray,
    anchor_fits: np.ndarray,
) -> None:
    """Fit the local lines. ``terms`` holds the robustness weights, and those times ``y``."""
    running, moments, sums = np.empty((len(cuts), 2, _N_POWERS)), np.empty((_N_POWERS, 4)), np.empty((2, 3))
    extent = x[-1] - x[0]
    for a in range(len(windows)):
        window, radius = windows[a], radii[a]
        pivot, anchor = window[_PIVOT], cuts[window[_ANCHOR]]
        if a == 0 or pivot != windows[a - 1, _PIVOT]:
            first = last = pivot
            for other in range(a, len(windows)):
                if windows[other, _PIVOT] != pivot:
                    break
                first, last = min(first, windows[other, _START]), max(last, windows[other, _STOP])
            _accumulate_powers(x, terms, cuts, first, pivot, last, running)
        start, stop = cuts[window[_START]], cuts[window[_STOP]]
        _compute_sums_from_powers(
            running, window, (x[anchor] - x[cuts[pivot]]) / radius, extent / radius, moments, sums
        )
        if not (radius > 1e-12 * extent and sums[0, 0] > 1e-4 * (stop - start)):  # cancellation would dominate
            _compute_sums_from_points(x, terms, start, stop, x[anchor], radius, sums)
        total = sums[0, 0]
        if total <= 0:
            anchor_fits[a] = y[anchor]
            continue
        mean_u, mean_y = sums[0, 1] / total, sums[1, 0] / total
        variance = sums[0, 2] / total - mean_u * mean_u
        anchor_fits[a] = mean_y
        if variance * radius * radius > 1e-6 * extent * extent:
            anchor_fits[a] -= mean_u * (sums[1, 1] / total - mean_u * mean_y) / variance


@compile_kernel(fastmath=True)
def _interpolate_segment(x: np.ndarray, origin: float, intercept: float, slope: float, fitted: np.ndarray) -> None:
    for i in range(len(x)):
        fitted[i] = intercept + slope * (x[i] - origin)


@compile_kernel
def _select_median(values: np.ndarray) -> float:
    """Quickselect without branches in its loops. ``values`` is overwritten."""
    n = len(values)
    rank, even = (n - 1) // 2, n % 2 == 0
    above = np.inf  # the smallest value discarded as too large
    while True:
        a, b, c = values[n // 4], values[n // 2], values[3 * n // 4]
        pivot = max(min(a, b), min(max(a, b), c))
        n_below = n_at_most = 0
        for i in range(n):
            n_below += values[i] < pivot
            n_at_most += not values[i] > pivot
        if n_below <= rank < n_at_most:
            break
        n_kept = np.uint64(0)
        sign = 1.0 if rank < n_below else -1.0
        for i in range(n):
            value = values[i]
            values[n_kept] = value
            n_kept += np.uint64(sign * value < sign * pivot)
        if rank < n_below:
            n, above = n_below, pivot
        else:
            n, rank = n - n_at_most, rank - n_at_most
    if not even or rank + 1 < n_at_most:
        return pivot
    for i in range(n):
        if pivot < values[i] < above:
            above = values[i]
    return (pivot + above) / 2


@compile_kernel(fastmath=True)
def _update_robustness_weights(y: np.ndarray, fitted: np.ndarray, terms: np.ndarray) -> bool:
    """Set bisquare weights from the residuals; return false if most residuals are already zero."""
    weights, weighted = terms[0], terms[1]
    negligible = 0.0  # R's limit, plus rounding error: a fit that interpolates must not be reweighted by noise
    for i in range(len(y)):
        weights[i] = abs(y[i] - fitted[i])
        negligible += 1e-7 * weights[i] + 1e-11 * abs(y[i])
    limit = 6 * _select_median(weights)
    if not limit > negligible / len(y):
        return False
    for i in range(len(y)):
        ratio = abs(y[i] - fitted[i]) / limit
        root = 1.0 if ratio <= 0.001 else 1 - ratio * ratio
        weights[i] = root * root if ratio <= 0.999 else 0.0
        weighted[i] = weights[i] * y[i]
    return True


@compile_kernel
def _smooth_responses(
    x: np.ndarray,
    order: np.ndarray,
    cuts: np.ndarray,
    windows: np.ndarray,
    radii: np.ndarray,
    iterations: int,
    responses: np.ndarray,
    out: np.ndarray,
) -> None:
    n, n_anchors = len(x), len(windows)
    y, fitted, terms, anchor_fits = np.empty(n), np.empty(n), np.empty((2, n)), np.empty(n_anchors)
    for row in range(len(responses)):
        for i in range(n):
            y[i] = responses[row, order[i]]
            terms[0, i], terms[1, i] = 1.0, y[i]
        for iteration in range(iterations + 1):
            _fit_anchors(x, y, terms, cuts, windows, radii, anchor_fits)
            for a in range(n_anchors):
                start, stop, slope = cuts[windows[a, _ANCHOR]], n, 0.0
                if a + 1 < n_anchors:
                    stop = cuts[windows[a + 1, _ANCHOR]]
                    slope = (anchor_fits[a + 1] - anchor_fits[a]) / (x[stop] - x[start])
                _interpolate_segment(x[start:stop], x[start], anchor_fits[a], slope, fitted[start:stop])
            if iteration == iterations or not _update_robustness_weights(y, fitted, terms):
                break
        for i in range(n):
            out[row, order[i]] = fitted[i]
