"""List the result files that were not measured on the present source, and exit with 1 if any.

python -m tools.measure.outdated
"""

import json
import sys
from pathlib import Path

from tools.measure.report import RESULTS, SOURCE
from triton_conv.autotune import store


def outdated(folder: Path) -> dict[Path, str | None]:
    """Each such file, with the source that it names. Tuned tables name none, and are left out."""
    files = {path: json.loads(path.read_bytes()) for path in sorted(folder.rglob("*.json"))}
    sources = {
        path: fields.get("environment", fields).get("source")
        for path, fields in files.items()
        if fields["format"] != store.FORMAT
    }
    return {path: source for path, source in sources.items() if source != SOURCE}


def main() -> int:
    print(f"The present source is {SOURCE}.")
    for path, source in (found := outdated(RESULTS)).items():
        print(f"{path.relative_to(RESULTS)}: {source or 'names no source'}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
