"""Time one row: our function and its peers, from the smallest size up."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache

from .cases import CASES
from .data import Cells, copy_annotations, simulate_cells
from .peers import BOTH, SPARSE, get_installed_version
from .worker import FORK, Worker

#: The size of first calls.
SMALL = 500
#: Seconds after which a call is stopped. A peer gets at least as long as we took.
OUR_TIMEOUT, PEER_TIMEOUT = 120, 8
#: A peer that another beats is dropped once it takes so many seconds, which are no longer just its fixed costs.
MIN_COMPARABLE_SECONDS = 0.25


def run_in_fork(function, *args):
    with ProcessPoolExecutor(1, mp_context=FORK) as pool:
        return pool.submit(function, *args).result()


@cache
def get_cells(n_cells):
    return Cells(run_in_fork(simulate_cells, n_cells))


def _compute_results(name, n_cells):
    adata = get_cells(n_cells).build_adata("logs")
    CASES[name].prepare(adata)()
    return copy_annotations(adata)


def ensure_results(name, n_cells):
    """Make sure that the cells carry the results of a row, and of those before it."""
    cells = get_cells(n_cells)
    if name is not None and name not in cells.steps:
        ensure_results(CASES[name].after, n_cells)
        cells.annotations = run_in_fork(_compute_results, name, n_cells)
        cells.steps.add(name)


class Contender:
    """Our function or a peer, with its `record`: the time of the first call, and results by size and storage."""

    def __init__(self, case, peer=None):
        self.case, self.peer, self.worker = case, peer, None
        self.storages = peer.storages if peer else BOTH if case.reads else SPARSE
        self.record = {"scale": 1, "sizes": {}}
        if peer:
            self.record |= {"label": peer.label, "same": peer.same, "scale": peer.scale}
        #: The least time of a call at the latest size.
        self.latest = 0

    def _prepare_call(self, n_cells, storage):
        adata = get_cells(n_cells).build_adata(self.case.reads, storage)
        if self.peer is None:
            return self.case.prepare(adata)
        if self.case.reads:
            adata.X = adata.X.copy()  # some peers write to it
        return self.peer.prepare(adata)

    def start_worker(self, timeout):
        """Make the first call. If that adds kernels to the disk cache, make it again in a new process."""
        for _ in range(2):
            self.stop_worker()
            self.worker = Worker(self._prepare_call, *[self.peer.import_package] if self.peer else [])
            self.record["first"] = self._record_result(
                self.worker.time_call(SMALL, self.storages[0], timeout, first=True)
            )
            if not self.record["first"].get("uncached"):
                break

    def time_call(self, n_cells, timeout):
        results = {}
        for storage in self.storages:
            if self.worker:
                results[storage] = self._record_result(self.worker.time_call(n_cells, storage, timeout))
        if results:
            self.record["sizes"][str(n_cells)] = results
            self.latest = min(result.get("seconds", timeout) for result in results.values())

    def _record_result(self, result):
        if "seconds" not in result:
            self.worker = None
        return {key: round(value, 5) if isinstance(value, float) else value for key, value in result.items()}

    def stop_worker(self):
        if self.worker:
            self.worker.stop_worker()
        self.worker = None


def _should_drop_peer(competitor, ours, competitors):
    """Whether a peer would pass the timeout at the next size, or lose to another peer."""
    peer_seconds = competitor.latest * competitor.peer.scale
    alike = [
        each.latest * each.peer.scale for each in competitors if each.peer.same == competitor.peer.same and each.latest
    ]
    beaten = competitor.latest > MIN_COMPARABLE_SECONDS and peer_seconds > min(alike)
    return beaten or (competitor.latest > PEER_TIMEOUT / 5 and peer_seconds > ours.latest)


def time_row(case, sizes):
    """Returns what is saved of the row."""
    versions = {peer.package: get_installed_version(peer.package) for peer in case.peers}
    row = {"name": case.name, "versions": versions}
    try:
        for n_cells in {SMALL, *sizes}:
            ensure_results(case.after, n_cells)
    except Exception as error:
        return row | {"ours": {"scale": 1, "first": {"error": f"{case.after} failed: {error}"}, "sizes": {}}}
    ours, competitors = Contender(case), [Contender(case, peer) for peer in case.peers if versions[peer.package]]
    try:
        ours.start_worker(OUR_TIMEOUT)
        for competitor in competitors:
            competitor.start_worker(PEER_TIMEOUT)
        for n_cells in sizes:
            ours.time_call(n_cells, OUR_TIMEOUT)
            for competitor in competitors:
                competitor.time_call(n_cells, max(PEER_TIMEOUT, ours.latest / competitor.peer.scale))
            for competitor in competitors:
                if _should_drop_peer(competitor, ours, competitors):
                    competitor.stop_worker()
    finally:
        for contender in (ours, *competitors):
            contender.stop_worker()
    return row | {"ours": ours.record, "peers": [competitor.record for competitor in competitors]}
