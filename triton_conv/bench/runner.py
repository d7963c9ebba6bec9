"""Every contender on one shape: check it, and only then time it."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from triton_conv.autotune import configs
from triton_conv.autotune.gpus import gpu_of
from triton_conv.autotune.select import Choice, config_for
from triton_conv.bench import leaderboard, search, timing
from triton_conv.bench.baselines import BASELINES, BEST_FFT, LEADERBOARD_REFERENCE, Baseline
from triton_conv.bench.case import Call, Case, Unavailable
from triton_conv.bench.flags import Flags
from triton_conv.bench.results import Ceilings, Row, ShapeResult
from triton_conv.cli.arguments import rung_for
from triton_conv.core.accuracy import has_long_filter
from triton_conv.core.problem import Refusal
from triton_conv.lowering.passes import core_of
from triton_conv.runtime.plan import Plan, heard_by
from triton_conv.testing import imitation

BASELINE_LIMIT = 1e-2  # baselines have no contract, but past this one computed something else


@dataclass
class Runner:
    case: Case
    ceilings: Ceilings | None  # None: check only
    autotune: bool = False
    cuda_graph: bool = False
    leaderboard: torch.Tensor | None = None  # its reference's result

    def __post_init__(self) -> None:
        self.reference: Any = self.case.reference()
        _ = self.reference.exact  # first, so that a lack of memory for it is no contender's fault
        case, fp32 = self.case, self.case.problem.dtype == torch.float32
        if case.is_plain and case.x.is_cuda and fp32 and not has_long_filter(case.problem):
            with contextlib.suppress(Unavailable):
                self.leaderboard = LEADERBOARD_REFERENCE.flags.run(case.in_torch())

    def run(
        self, rungs: Sequence[str], baselines: Sequence[Baseline], others: Sequence[Row] = ()
    ) -> ShapeResult:
        """`others` were measured elsewhere, and join the table after the rungs."""
        case, rows_of = self.case, self._rung_rows if self.case.is_plain else self._layer_rows
        rows = [row for name in rungs for row in rows_of(name)] + list(others)
        rows += [b.flags.run(functools.partial(self._baseline_row, b)) for b in baselines]
        result = ShapeResult(case.key, case.bias is not None, case.direct_cost.flops, rows)
        add_speedups(result, case.problem.number_format == "tf32")
        return result

    def _baseline_row(self, baseline: Baseline) -> Row:
        problem, cost = self.case.problem, self.case.direct_cost
        if problem.dtype == torch.float32:
            cost = cost._replace(unit="tf32" if baseline.flags.tf32 else "fp32")
        row = Row(baseline.name, "baseline", cost)
        with self._attempt(row):
            if baseline.is_cudnn and not self.case.x.is_cuda:
                raise Unavailable("needs a GPU")
            if baseline.fp32_only and problem.dtype != torch.float32:
                raise Unavailable("is for fp32 tensors")
            if not (self.case.is_plain or baseline.any_layer):
                raise Unavailable("is for plain 2-D forward passes")
            try:
                call = baseline.build(self.case)
                if isinstance(call, dict):
                    call, row.note = self._fastest(call)
                self._check_then_time(row, call(), call, self._baseline_violation)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # a library's refusal should not end the run
                row.status, row.note = "failed", str(error).partition("\n")[0]
        return row

    def _fastest(self, methods: dict[str, Call]) -> tuple[Call, str]:
        """One of a baseline's methods, and a note that names it. Untimed, the first will do."""
        if not self.ceilings or len(methods) == 1:
            name = next(iter(methods))
            return methods[name], name
        times = timing.try_briefly(methods, self.cuda_graph)
        name = min(times, key=times.__getitem__)
        untimed = f", {len(methods) - len(times)} more not timed" * (len(times) < len(methods))
        return methods[name], f"{name} (fastest of {len(times)}{untimed})"

    def _baseline_violation(self, y: torch.Tensor) -> str | None:
        if math.isnan(error := self.reference.error(y)):
            return "some outputs are NaN, or were never written"
        return None if error <= BASELINE_LIMIT else f"error {error:.1e}"

    @contextlib.contextmanager
    def _attempt(self, row: Row) -> Iterator[None]:
        print(f"{self.case.key}: {row.name}", file=sys.stderr, flush=True)
        try:
            yield
        except search.NoneRight as fault:
            row.status, row.note = "wrong", str(fault)
        except Unavailable as reason:
            row.status, row.note = "skipped", str(reason)
        except torch.OutOfMemoryError:
            row.status, row.note = "out of memory", ""
        torch.cuda.empty_cache()  # each contender starts with all the memory

    def _check_then_time(
        self, row: Row, y: torch.Tensor, call: Call, judge: Callable[[torch.Tensor], str | None]
    ) -> None:
        if math.isfinite(error := self.reference.error(y)):
            row.error = error
        if self.leaderboard is not None:
            row.rejected = count_rejected(y, self.leaderboard)
            row.same_bits = torch.equal(y, self.leaderboard)
        fault = judge(y)
        if not fault and self.ceilings:
            row.extra_bytes = timing.extra_bytes(call)
            if self.cuda_graph:
                call = timing.as_graph_replay(call)
                fault = judge(call())
        if fault:
            row.status, row.note = "wrong", fault
        elif self.ceilings:
            row.ms, row.spread, row.runs = timing.measure(call)
            row.tflops = self.case.direct_cost.flops / row.ms / 1e9
            row.roofline_share = self.ceilings.floor_ms(row.cost) / row.ms

    def _rung_rows(self, name: str) -> Iterator[Row]:
        """The whole call and, where the rung transforms its weight, the prepared call."""
        case, problem, gpu = self.case, self.case.problem, gpu_of(self.case.x.device)
        rung, row = rung_for(name, problem, gpu), Row(name, "rung", case.direct_cost)
        with self._attempt(row):
            if reason := rung.refusal(core := core_of(problem), gpu):
                raise Unavailable(reason)
            choice = config_for(rung, core, gpu)
            if searched := self.autotune and name != "auto":
                choice = Choice(search.fastest_config(rung, case, self.reference), "autotune")
            row.config, row.note = configs.to_json(choice.config), choice.source
            if name == "auto":
                row.note = f"{rung.name}, {row.note}"
            row.cost = rung.cost(problem, choice.config, False)
            # Unless it was just searched for, let the call look its config up, as a user's does.
            config = choice.config if searched else None
            self._measure_rung(row, case.on_triton(name, config=config))
        yield row

        if rung.prepare and row.status == "ok" and name != "auto":
            cost = rung.cost(problem, choice.config, True)
            row = Row(f"{rung.name}_prepared", "prepared", cost, note=row.note, config=row.config)
            with self._attempt(row):
                self._measure_rung(row, case.prepared(kernel=name, config=config))
            yield row

    def _layer_rows(self, name: str) -> Iterator[Row]:
        """For other ranks, transposes and gradients. The note names the rungs that convolved."""
        row, ran = Row(name, "rung", self.case.direct_cost), list[Plan]()

        def note(plan: Plan, operands: Any) -> bool:
            if plan.core.pass_ != "bias_gradient":
                ran.append(plan)
            return True

        def first_call() -> Any:
            with heard_by(note):
                return call()

        with self._attempt(row):
            try:
                call = self.case.on_triton(name)
                y = Flags(deterministic=True).run(
                    first_call
                )  # then torch fills new tensors with NaN
            except ValueError as error:
                raise Unavailable(error.reason if isinstance(error, Refusal) else error) from None
            row.note = ", ".join(dict.fromkeys(plan.rung.name for plan in ran))
            # One rung's cost describes the call if that rung takes the whole of it at once.
            (plan, *others), rank = ran, max(self.case.problem.rank, 2)
            if whole := not others and plan.core.rank == rank:
                row.cost = plan.rung.cost(plan.core, plan.config, False)
                row.config, row.note = configs.to_json(plan.config), f"{row.note}, {plan.source}"
            self._check_then_time(row, y, call, self.reference.violation)
            row.roofline_share = row.roofline_share if whole else None
        yield row

    def _measure_rung(self, row: Row, call: Callable[..., torch.Tensor]) -> None:
        y = call(out=self.case.poisoned_output())
        self._check_then_time(row, y, call, self.reference.violation)

    def measure_submission(self, row: Row, call: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`call` takes the tensor to write into. It is held to a baseline's accuracy."""
        out = self.case.poisoned_output()
        with self._attempt(row):
            call(out)  # a first call may differ from the rest, by compiling or capturing
            with imitation.cuda_on(out.device.type):  # its own tensors start as NaN too
                y = call(out.fill_(torch.nan))
            if not isinstance(y, torch.Tensor) or (y.shape, y.device) != (out.shape, out.device):
                row.status, row.note = "wrong", "it returns no tensor like the output"
                return
            self._check_then_time(row, y.float(), lambda: call(out), self._baseline_violation)
            if y is out and row.extra_bytes is not None:
                row.extra_bytes += out.nbytes  # the call did not allocate its output


def count_rejected(y: torch.Tensor, reference: torch.Tensor) -> int:
    """Elements that the leaderboard's check would reject."""
    return int(leaderboard.rejected(y, reference).sum())


def add_speedups(result: ShapeResult, tf32: bool = False) -> None:
    """Compare every timed row with its rivals in the same run; TF32 only if the rungs had it."""
    times = {row.name: row.ms for row in result.rows if row.ms is not None}
    rivals = [b for b in BASELINES.values() if b.is_cudnn and (tf32 or not b.flags.tf32)]
    for key, baselines in (
        ("best", rivals),
        ("one_call", [b for b in rivals if b.one_call]),
        ("reference", [LEADERBOARD_REFERENCE]),
        ("torch_fft", [BEST_FFT]),
    ):
        if names := [b.name for b in baselines if b.name in times]:
            rival = result.rivals[key] = min(names, key=times.__getitem__)
            for name, ms in times.items():
                result.row(name).speedups[key] = times[rival] / ms
