"""`shardtensor inspect`: what a checkpoint holds, and whether it is intact."""

import argparse
import json
from collections import Counter
from typing import Any

from shardtensor.checkpoint import together
from shardtensor.checkpoint.locations import Folder
from shardtensor.comm.trace import format_bytes
from shardtensor.progress import printable, progress

Report = dict[str, Any]

_MOST_LISTED = 20


def run(options: argparse.Namespace) -> int:
    folder = Folder(options.checkpoint)
    with together.on_all_ranks(f"inspect {folder}", "Nothing has been changed."):
        report = {"checkpoint": str(folder), **_examine(folder)}
    report["whole"] = not report["damage"]
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print(*map(printable, _contents(report) + _verdict(report)), sep="\n")
    return 0 if report["whole"] else 1


def _examine(folder: Folder) -> Report:
    from shardtensor.checkpoint import metadata, verifying
    from shardtensor.checkpoint.reader import Saved

    try:
        saved = Saved(folder)
    except metadata.Damage as error:
        return {"damage": [together.describe(error)]}
    files = saved.places()
    stored: Counter[str] = Counter()
    for place, index in (pair for places in files.values() for pair in places):
        stored[index.fqn] += place.length
    groups: dict[str, Counter[str]] = {}
    for key, nbytes in stored.items():
        groups.setdefault(key.partition(".")[0], Counter()).update(entries=1, stored_bytes=nbytes)
    with progress(f"Checking {folder}", stored.total()) as advance:
        damage = list(verifying.damage_in(saved, advance))
    return {
        "format_version": saved.version,
        "ranks": saved.notes.get("ranks"),
        "files": len(files),
        "stored_bytes": stored.total(),
        "keys": dict(sorted(groups.items())),
        "tensors": [
            {
                "key": key,
                "shape": list(entry.size),
                "dtype": str(entry.properties.dtype).removeprefix("torch."),
                "bytes": entry.size.numel() * entry.properties.dtype.itemsize,
            }
            for key in saved.entries
            if (entry := saved.tensor(key))
        ],
        "objects": [key for key in saved.entries if not saved.tensor(key)],
        "checksums": "xxh3" if saved.notes else "crc32",
        "damage": damage,
    }


def _contents(report: Report) -> list[str]:
    if "tensors" not in report:
        return []
    version, ranks, files = (report[key] for key in ("format_version", "ranks", "files"))
    facts = [
        f"format version {version}" if version else "torch's own format",
        *([f"saved by {ranks} rank{'s' * (ranks > 1)}"] if ranks else []),
        f"{format_bytes(report['stored_bytes'])} in {files} file{'s' * (files != 1)}",
    ]
    # List only the model's tensors, if there are any. Optimizer state and generators would make the
    # list long, and appear only in the totals.
    weights = [t for t in report["tensors"] if t["key"].startswith("model.")] or [
        t for t in report["tensors"] if not t["key"].startswith("random.")
    ]
    tensors = [
        (
            t["key"],
            " x ".join(map(str, t["shape"])) or "scalar",
            t["dtype"],
            format_bytes(t["bytes"]),
        )
        for t in weights
    ]
    keys = [
        (key, f"{group['entries']:,}", format_bytes(group["stored_bytes"]))
        for key, group in report["keys"].items()
    ]
    return [
        f"{report['checkpoint']}: {', '.join(facts)}",
        *_table(("Tensor", "Shape", "Dtype", "Size"), tensors),
        *_table(("Key", "Entries", "Stored"), keys),
        "",
    ]


def _verdict(report: Report) -> list[str]:
    if damage := report["damage"]:
        more = len(damage) - _MOST_LISTED
        return [
            f"DAMAGED: {report['checkpoint']}",
            *(f"  {sentence}" for sentence in damage[:_MOST_LISTED]),
            *[f"  and {more} more, which --json lists"] * (more > 0),
        ]
    if report["checksums"] == "xxh3":
        return ["WHOLE: every checksum matches."]
    return ["WHOLE as far as this format tells: it has only the CRCs that torch gives the values."]


def _table(headings: tuple[str, ...], rows: list[Any]) -> list[str]:
    """A table as plain lines, not cut to the terminal's width, so that they can be searched."""
    lines = [headings, *((printable(name), *others) for name, *others in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    aligned = ([name.ljust(first), *map(str.rjust, others, widths)] for name, *others in lines)
    return ["", *map("  ".join, aligned)] if rows else []
