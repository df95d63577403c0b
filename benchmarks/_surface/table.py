"""Saved rows, as Markdown."""

from itertools import groupby

PARTS = {
    "pp": "Preprocessing",
    "tl": "Tools",
    "get": "Tables",
    "metrics": "Metrics",
    "datasets": "Simulations",
    "pl": "Plots",
}
STORAGES = ("sparse", "dense")
#: A peer counts as faster if it saves this fraction of our time, and this many seconds.
MARGIN, MIN_SECONDS_SAVED = 0.1, 0.01
#: Growth from 5,000 to 50,000 cells is listed if it is so steep, and ends above this many seconds.
MAX_GROWTH, MIN_SECONDS = 15, 0.1


def format_number(value):
    if value < 0.001:
        return "< 0.001"
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.{1 if value >= 0.995 else 2 if value >= 0.0095 else 3}f}"


def get_seconds(record, size, storage):
    """The time of a call that ended, or None."""
    result = record["sizes"].get(size, {}).get(storage, {})
    return result["seconds"] * record["scale"] if "seconds" in result else None


def _get_min_seconds(record, size, storage):
    """The same, or the timeout for a call that was stopped."""
    return get_seconds(record, size, storage) or record["sizes"].get(size, {}).get(storage, {}).get("over")


def _format_time(result, scale):
    if "seconds" in result:
        return format_number(result["seconds"] * scale + result.get("loading", 0))
    return f"> {format_number(result['over'] * scale)}" if "over" in result else "failed"


def _format_storage_pair(results, text, both):
    """'sparse / dense', with a dash for the one that is absent."""
    if not results:
        return ""
    return " / ".join(text(results[each]) if each in results else "–" for each in STORAGES[: 1 + both])


def _list_records(row):
    return row["ours"], *row.get("peers", [])


def _format_name(row):
    function, _, variant = row["name"].partition(" ")
    return f"`{function}` {variant}".strip()


def _format_peer_name(record):
    return record["label"] + (" †" if record["scale"] != 1 else "")


def _format_line(title, record, sizes, both):
    times = [
        _format_storage_pair(record["sizes"].get(size), lambda result: _format_time(result, record["scale"]), both)
        for size in sizes
    ]
    ended = {storage: result for storage, result in record["sizes"].get(sizes[-1], {}).items() if "gb" in result}
    memory = _format_storage_pair(ended, lambda result: f"{result['gb']:.2f}", both) if record["scale"] == 1 else ""
    return [title, _format_time(record["first"], record["scale"]), *times, memory]


def _rank_peer(record):
    """Sorts peers: the one that got furthest, and was fastest there, comes first."""
    times = [(-int(size), get_seconds(record, size, each)) for size in record["sizes"] for each in STORAGES]
    return min((pair for pair in times if pair[1] is not None), default=(0, 0))


def format_lines(row, sizes, *, every_peer=False):
    """Our function; the fastest peer that does its job (=); and the fastest that does only a like job (≈)."""
    both = any("dense" in results for record in _list_records(row) for results in record["sizes"].values())
    lines = [_format_line(_format_name(row), row["ours"], sizes, both)]
    for same, sign in ((True, "="), (False, "≈")):
        peers = sorted((peer for peer in row.get("peers", []) if peer["same"] == same), key=_rank_peer)
        lines += [
            _format_line(f"{sign} {_format_peer_name(peer)}", peer, sizes, both)
            for peer in peers[: None if every_peer else 1]
        ]
    return lines


def _format_markdown(header, body, n_left=1):
    rule = ["---"] * n_left + ["--:"] * (len(header) - n_left)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *body))


def _list_faster_peers(row, same):
    """A line for the peer that beats us by most at the largest size where any does."""
    losses = []
    for peer in (peer for peer in row.get("peers", []) if peer["same"] == same):
        for size in peer["sizes"]:
            for storage in STORAGES:
                ours, theirs = _get_min_seconds(row["ours"], size, storage), get_seconds(peer, size, storage)
                if ours and theirs and ours - theirs > max(MARGIN * ours, MIN_SECONDS_SAVED):
                    losses.append((int(size), ours / theirs, _format_peer_name(peer), storage, ours, theirs))
    if not losses:
        return []
    *_, peer, storage, ours, theirs = max(losses)
    where = "; ".join(f"{size:,}" for size in sorted({loss[0] for loss in losses}))
    return [
        [_format_name(row) + ", dense" * (storage == "dense"), peer, where, format_number(ours), format_number(theirs)]
    ]


def _format_faster_peers(rows, same):
    body = [line for row in rows for line in _list_faster_peers(row, same)]
    return _format_markdown(["Function", "Peer", "At cells", "Ours", "Peer's"], body, 3) if body else "None."


def _format_superlinear_rows(rows):
    body = []
    for row in rows:
        for storage in STORAGES:
            small, large = (_get_min_seconds(row["ours"], size, storage) for size in ("5000", "50000"))
            if small and large and large > max(MAX_GROWTH * small, MIN_SECONDS):
                body.append(
                    [_format_name(row), storage, format_number(small), format_number(large), f"{large / small:.0f}"]
                )
    return _format_markdown(["Function", "Storage", "5,000", "50,000", "Fold"], body, 2) if body else "None."


def iter_failures(row):
    for record in _list_records(row):
        results = [record["first"], *(result for each in record["sizes"].values() for result in each.values())]
        for error in (result["error"] for result in results if "error" in result):
            yield f"{_format_name(row)}, {record.get('label', 'ours')}: {error.splitlines()[0]}"


def _format_versions(rows):
    versions = sorted({pair for row in rows for pair in row["versions"].items()}, key=lambda pair: pair[0].lower())
    text = f"Peers: {', '.join(f'{package} {version}' for package, version in versions if version) or 'none'}."
    absent = [package for package, version in versions if not version]
    return text + (f" Not installed, and left out: {', '.join(absent)}." if absent else "")


def format_page(rows):
    sizes = sorted({size for row in rows for size in row["ours"]["sizes"]}, key=int) or ["500"]
    header = ["Seconds, sparse / dense", "First", *(f"{int(size):,}" for size in sizes), f"GB at {int(sizes[-1]):,}"]
    parts = [
        _format_versions(rows),
        *(f"Failed: {failure}" for row in rows for failure in iter_failures(row)),
        "### Where a peer is faster",
        f"By more than {MARGIN:.0%} and {MIN_SECONDS_SAVED} s."
        " Seconds are for the largest size listed. Doing the same job:",
        _format_faster_peers(rows, True),
        "Doing only a like job, usually a smaller one:",
        _format_faster_peers(rows, False),
        f"### Where time grows more than {MAX_GROWTH}-fold",
        f"From 5,000 to 50,000 cells, among calls that reach {MIN_SECONDS} s:",
        _format_superlinear_rows(rows),
    ]
    for part, members in groupby(rows, lambda row: row["name"].partition(".")[0]):
        parts += [
            f"### {PARTS[part]}",
            _format_markdown(header, [line for row in members for line in format_lines(row, sizes)]),
        ]
    return "\n\n".join(parts) + "\n"
