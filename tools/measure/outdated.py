"""List the result files whose kernels or configs have changed, and exit with 1 if there are any.

python -m tools.measure.outdated [FILE.json ...]
python -m tools.measure.outdated --snapshot FILE.json

It needs no GPU, but it needs the release of Triton that measured the file. A snapshot is a file
with no figures, for every pass of the zoo and the board. Take one before a refactoring, and check
it after.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import triton

from triton_conv.autotune import store
from triton_conv.autotune.gpus import KNOWN, Gpu, gpu_named
from triton_conv.autotune.registry import RUNGS
from triton_conv.bench.provenance import digest, digest_of_plan, name_of_plan
from triton_conv.bench.suites import FORMATS_OF_LAYERS, SUITES
from triton_conv.core.files import write_json
from triton_conv.runtime.gradients import gradient_plans
from triton_conv.runtime.internals import AbsentGpu
from triton_conv.runtime.plan import sketch
from triton_conv.testing import source

RESULTS = Path(__file__).parents[2] / "docs/results"


def compiled_digest(gpu: Gpu, name: str) -> str | None:
    AbsentGpu(gpu.arch).activate()
    return digest_of_plan(name, gpu)


def digests_now(gpu: Gpu, names: Sequence[str]) -> dict[str, str | None]:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        found = workers.map(functools.partial(compiled_digest, gpu), names)
        return dict(zip(names, found, strict=True))


def changes(fields: dict[str, Any]) -> list[str]:
    """Say why a file's figures no longer hold. The list is empty if they do."""
    origin = fields.get("environment", fields)
    if "plans" not in origin:
        return ["it names no plans"]
    if origin["triton"] != triton.__version__:
        return [f"it can be checked only under Triton {origin['triton']}"]
    now = digests_now(gpu_named(origin["gpu"]), [*origin["plans"]])
    changed = [name for name, then in origin["plans"].items() if now[name] != then]
    for name, then in origin.get("flags", {}).get("file", {}).items():
        if not os.path.isfile(name) or digest([[source.read(Path(name))]]) != then:
            changed.append(name)
    return changed


def snapshot(gpu: Gpu) -> dict[str, Any]:
    found = [sketch(it, gpu, name, strict=False) for it in SUITES["board"] for name in RUNGS]
    for layer, number_format in itertools.product(
        SUITES["zoo"] + SUITES["board"], FORMATS_OF_LAYERS
    ):
        plan = sketch(dataclasses.replace(layer, **number_format), gpu, bias=True)
        found += [plan, *gradient_plans(plan.target, (True, True, True)).present]
    digests = digests_now(gpu, [*dict.fromkeys(map(name_of_plan, found))])
    return {"gpu": gpu.name, "triton": triton.__version__, "plans": digests}


def main() -> int:
    parser = argparse.ArgumentParser(description="List the results whose kernels have changed.")
    parser.add_argument("files", type=Path, nargs="*", default=sorted(RESULTS.rglob("*.json")))
    parser.add_argument("--snapshot", type=Path, metavar="FILE", help="write one, for an H100")
    args, status = parser.parse_args(), 0
    if args.snapshot:
        write_json(args.snapshot, snapshot(KNOWN["H100"]))
        return 0
    for path in args.files:
        fields = json.loads(path.read_bytes())
        if fields.get("format") != store.FORMAT and (found := changes(fields)):
            print(f"{path}:", *found, sep="\n  ", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
