"""What the benchmarks share: time and memory of a call, a fresh process, and the purity of a graph."""

import json
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import psutil


def measured(call, pid=None):
    """Seconds, and the peak growth in GB of this process, or of the one that does the work."""
    process, done = psutil.Process(pid), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        call()
    finally:
        done.set()
    seconds = time.perf_counter() - start
    return seconds, (max(*sizes, process.memory_info().rss) - sizes[0]) / 1e9


def in_fresh_process(script, *arguments):
    """Run a script, and return the JSON that it prints last."""
    output = subprocess.run([sys.executable, script, *map(str, arguments)], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def neighbours(embedding, metric, rows=slice(10_000), k=15):
    """Exact neighbours of some cells, by scikit-learn, without the cells themselves."""
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=k + 1, metric=metric, algorithm="brute").fit(embedding)
    return np.concatenate(
        [index.kneighbors(part, return_distance=False)[:, 1:] for part in np.array_split(embedding[rows], 20)]
    )


def purity(labels, lists):
    """The share of neighbours with a cell's label, averaged per label and then over labels of ten cells or more."""
    own = np.asarray(labels)[: len(lists)]
    by_label = pd.Series((np.asarray(labels)[lists] == own[:, None]).mean(axis=1)).groupby(own)
    return float(by_label.mean()[by_label.size() >= 10].mean())
