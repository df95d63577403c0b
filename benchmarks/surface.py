"""Time every public function, dense and sparse, beside its peers, and rewrite the tables of docs/benchmarks/surface.md.

That page gives the method. Rows are saved as they come. The command needs `fork`, so it does not run on Windows.
"""

import argparse
import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"  # read when tqdm is imported

import matplotlib.pyplot as plt
import scanpy as sc
from _surface import table
from _surface.cases import CASES
from _surface.runner import time_row

import scanpy_sam as sam

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks" / "surface.md"
DOWNLOADS = {"datasets.olfactory", "datasets.schistosome"}  # their time is that of the network
MARK = "<!-- benchmarks/surface.py writes all that follows. -->\n"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", type=int, default=[500, 5000, 50_000])
    parser.add_argument("--only", nargs="*", help="time just the rows that start so, as pl. or tl.sam; keep the others")
    parser.add_argument("--resume", action="store_true", help="time just the rows that are not saved, or that failed")
    parser.add_argument("--page", type=Path, default=PAGE, help="the rows are saved beside it, as JSON lines")
    args = parser.parse_args()
    if unknown := [start for start in args.only or [] if not any(name.startswith(start) for name in CASES)]:
        parser.error(f"no row starts with {unknown}")
    public = {f"{part}.{name}" for part in sam.__all__ for name in getattr(sam, part).__all__}
    if different := (public - DOWNLOADS) ^ {case.function for case in CASES.values()}:
        parser.error(f"_surface/cases.py and the public functions differ in {sorted(different)}")
    return args


def disable_messages():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    plt.switch_backend("agg")
    sc.settings.n_jobs, sc.settings.autoshow, sc.settings.verbosity = -1, False, 0


def sort_rows(rows):
    return [rows[name] for name in CASES if name in rows]


def main():
    args, start = parse_arguments(), time.perf_counter()
    saved, sizes, rows = args.page.with_suffix(".jsonl"), sorted(args.cells), {}
    if (args.resume or args.only is not None) and saved.exists():
        rows = {row["name"]: row for row in map(json.loads, saved.read_text().splitlines())}
    disable_messages()
    for name, case in CASES.items():
        done = args.resume and name in rows and not any(table.iter_failures(rows[name]))
        if done or (args.only is not None and not name.startswith(tuple(args.only))):
            continue
        rows[name] = time_row(case, sizes)
        saved.write_text("".join(json.dumps(row) + "\n" for row in sort_rows(rows)))
        for line in table.format_lines(rows[name], list(map(str, sizes)), every_peer=True):
            print(
                f"{time.perf_counter() - start:4.0f} s  {line[0]:48}", *(f"{cell:>15}" for cell in line[1:]), flush=True
            )
    text = args.page.read_text(encoding="utf-8").partition(MARK)[0] if args.page.exists() else ""
    args.page.write_text(f"{text}{MARK}\n{table.format_page(sort_rows(rows))}", encoding="utf-8")
    sys.exit("\n".join(failure for row in sort_rows(rows) for failure in table.iter_failures(row)) or None)


if __name__ == "__main__":
    main()
