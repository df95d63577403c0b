"""Measure the false-positive rate and the power of every test, and rewrite docs/benchmarks/error_rates.md.

python benchmarks/error_rates.py [--only [MODULE ...]] [--print-only]

Each module of benchmarks/_error_rates saves its rows in docs/benchmarks/error_rates/. `--only` with no module just
rewrites the table from those.
"""

import argparse
import importlib
import logging
import pkgutil
from dataclasses import asdict
from pathlib import Path

import _error_rates
import pandas as pd

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks" / "error_rates.md"
ROWS_DIRECTORY = PAGE.with_suffix("")
MARKER = "<!-- benchmarks/error_rates.py writes all that follows. -->\n"
HEADER = "| Test | Scenario | Null tests | p < 0.05 | False at 5% FDR | Power |\n|---|---|--:|--:|--:|--:|\n"


def format_row(row):
    rate, power = ("" if pd.isna(value) else f"{value:.1%}" for value in (row.false_positive_rate, row.power))
    return f"| {row.test} | {row.scenario} | {row.n_null:,} | {rate} | {row.false_discoveries:,.1f} | {power} |\n"


def run_module(name, *, save):
    results = []
    try:
        for result in importlib.import_module(f"_error_rates.{name}").run_scenarios():
            print(format_row(result), end="", flush=True)
            results.append(asdict(result))
    except FileNotFoundError as error:
        print(f"{name}: {error} is missing, so the saved rows are kept.")
        return
    if save:
        ROWS_DIRECTORY.mkdir(exist_ok=True)
        pd.DataFrame(results).to_csv(ROWS_DIRECTORY / f"{name}.csv", index=False, float_format="%.5g")


def write_page():
    tables = [pd.read_csv(path) for path in sorted(ROWS_DIRECTORY.glob("*.csv"))]
    rows = "".join(format_row(row) for table in tables for row in table.itertuples())
    PAGE.write_text(f"{PAGE.read_text('utf-8').partition(MARKER)[0]}{MARKER}\n{HEADER}{rows}", "utf-8")


def main():
    modules = [module.name for module in pkgutil.iter_modules(_error_rates.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=modules, default=modules)
    parser.add_argument("--print-only", action="store_true", help="write no file")
    arguments = parser.parse_args()
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    for name in arguments.only:
        run_module(name, save=not arguments.print_only)
    if not arguments.print_only:
        write_page()


if __name__ == "__main__":
    main()
