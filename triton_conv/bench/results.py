"""One run's figures, and the JSON file that keeps them (see docs/formats.md)."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from triton_conv.core.files import write_json
from triton_conv.core.problem import Cost

FORMAT, VERSION = "triton-conv-results", 1

Status = Literal["ok", "wrong", "skipped", "out of memory", "failed"]


@dataclass
class Peaks:
    """The measured peak throughput of a GPU."""

    bytes_per_second: float
    flops_per_second: dict[str, float]  # by `Cost.unit`

    def arithmetic_ms(self, cost: Cost) -> float:
        return 1e3 * (cost.flops / self.flops_per_second[cost.unit])

    def memory_ms(self, cost: Cost) -> float:
        return 1e3 * (cost.bytes / self.bytes_per_second)

    def speed_of_light_ms(self, cost: Cost) -> float:
        """Return the roofline's time: neither the arithmetic nor the traffic can finish sooner."""
        return max(self.arithmetic_ms(cost), self.memory_ms(cost))


@dataclass
class Row:
    """One contender on one shape. What was not measured is None."""

    name: str
    kind: Literal["rung", "prepared", "baseline", "file"]
    cost: Cost
    status: Status = "ok"
    note: str = ""  # why it is not ok, or where its config came from
    config: dict[str, Any] | None = None
    error: float | None = None
    rejected: int | None = None
    same_bits: bool | None = None
    extra_bytes: int | None = None
    ms: float | None = None
    spread: float | None = None
    runs: int | None = None
    tflops: float | None = None
    roofline_share: float | None = None
    speedups: dict[str, float] = field(default_factory=dict)  # keyed as `ShapeResult.rivals`


@dataclass
class ShapeResult:
    problem: str  # `Problem.key`
    bias: bool
    flops: int
    rows: list[Row]
    rivals: dict[str, str] = field(default_factory=dict)  # the baseline behind each speed-up

    def row(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]


@dataclass
class Results:
    environment: dict[str, Any]
    cuda_graph: bool
    ceilings: Peaks | None  # None when nothing was timed
    shapes: list[ShapeResult]

    def shape(self, problem_key: str) -> ShapeResult:
        return {shape.problem: shape for shape in self.shapes}[problem_key]


def save(results: Results, path: Path | str) -> None:
    fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(results)}
    write_json(Path(path), fields)


def load(path: Path | str) -> Results:
    try:
        fields = json.loads(Path(path).read_bytes())  # bytes, so that json copes with a BOM
        found = fields.pop("format"), fields.pop("version")
        if found != (FORMAT, VERSION):
            raise ValueError(f"it is version {found[1]} of {found[0]}")
        for shape in fields["shapes"]:
            shape["rows"] = [Row(**row | {"cost": Cost(*row["cost"])}) for row in shape["rows"]]
        fields["shapes"] = [ShapeResult(**shape) for shape in fields["shapes"]]
        fields["ceilings"] = fields["ceilings"] and Peaks(**fields["ceilings"])
        return Results(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a version {VERSION} {FORMAT} file: {error}") from error
