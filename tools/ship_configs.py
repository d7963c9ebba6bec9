"""Turn the winners of a search into a shipped table.

    python run_bench.py --kernel NAME --suite board,cnn --autotune --json search.json
    python -m tools.ship_configs search.json

Entries that the search did not cover stay as they are.
"""

import argparse
import json
import re
from pathlib import Path

from triton_conv.autotune import shipped
from triton_conv.bench import results
from triton_conv.files import write_atomically


def ship(search: results.Results, folder: Path) -> Path:
    env = search.environment
    found = [
        {
            "kernel": row.name,
            "problem": shape.problem,
            "config": row.config,
            "ms": round(row.ms, 4),
            "triton": env["triton"],
        }
        for shape in search.shapes
        for row in shape.rows
        if row.kind == "rung" and row.note == "autotune" and row.ms is not None
    ]
    if not found:
        raise ValueError("these results hold no winner: run the benchmark with --autotune on a GPU")

    path = folder / (re.sub("[^a-z0-9]+", "_", env["gpu"].lower()) + ".json")
    kept = shipped.read_fields(path)["entries"] if path.exists() else []
    entries = {(entry["kernel"], entry["problem"]): entry for entry in kept + found}
    table = {
        "format": shipped.FORMAT,
        "version": shipped.VERSION,
        "gpu": env["gpu"],
        "capability": env["capability"],
        "entries": [entries[key] for key in sorted(entries)],
    }
    write_atomically(path, (json.dumps(table, indent=1) + "\n").encode())
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Turn the winners of a search into a shipped table."
    )
    parser.add_argument("search", type=Path, help="written by run_bench.py --autotune --json")
    try:
        print(ship(results.load(parser.parse_args().search), shipped.FOLDER))
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
