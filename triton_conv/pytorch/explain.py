"""`triton_conv.explain`: which rung and config a call would run and why, or each of a model's."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import torch
import triton
from tabulate import tabulate
from torch import Tensor
from torch.nn import Module

from triton_conv.autotune import configs, registry, store
from triton_conv.core.activations import Spelled
from triton_conv.core.geometry import Paddings, joined, nearest_rank
from triton_conv.core.problem import Refusal, in_pass
from triton_conv.kernels.common.epilogue import Norm
from triton_conv.lowering.passes import core_of
from triton_conv.pytorch import enabled
from triton_conv.pytorch.compiler import sites
from triton_conv.pytorch.request import ConvRequest, plan_request
from triton_conv.pytorch.warm_up import unchanged
from triton_conv.runtime import dispatch, internals, tensors
from triton_conv.runtime.gradients import Needed, gradient_plans, needed_by
from triton_conv.runtime.plan import Plan, heard_by, make_plan
from triton_conv.runtime.replay import Tensors

SOURCES = {
    "user's table": "it won when {problem} was tuned on this GPU",
    "table": "it won when {problem} was tuned for the shipped table",
    "cost model": "no table has {problem}, and the cost model predicts this to be fastest",
    "default": "no table has {problem}, so it follows the rung's rule of thumb",
    "argument": "it was passed as config=",
}
GUARDED = "guarded. Every output is within the promise of docs/accuracy.md, or else is recomputed"
IN_FP8 = "fp8 products, with a scale for each image and each filter. Errors are about 4%"


@dataclass(frozen=True)
class Explanation:
    """`print` shows it in words."""

    problem: str  # its key
    kernel: str
    config: triton.Config
    source: str  # of the config
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        head = f"{self.problem}: {self.kernel} {configs.label(self.config)}"
        return "\n  ".join([head, *self.reasons])


def explain_call(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: Paddings = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kernel: str = "auto",
    precision: str = "fp32",
    config: triton.Config | None = None,
    out: torch.Tensor | None = None,
    activation: Spelled = None,
    residual: torch.Tensor | None = None,
    output_padding: int | Sequence[int] | None = None,
    pass_: str = "forward",
) -> Explanation:
    """Say what a convolution would do with these arguments. Nothing is compiled or launched.

    The weight gives the rank. With an `output_padding`, even of 0, the convolution is transposed.
    `pass_` may also be "input_gradient" or "weight_gradient".
    `explain(model, *args, **kwargs)` gives a row for each convolution of that call instead.
    """
    tensors.check_operands(input=input, weight=weight, bias=bias, out=out, residual=residual)
    rank = nearest_rank(weight.shape)
    x = input.unsqueeze(0) if input.dim() == rank + 1 else input
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    request = ConvRequest(rank, *options, output_padding is not None, output_padding)
    plan = plan_request(request, x, weight, bias, residual=residual)
    if in_pass(plan.problem, pass_) is plan.problem:
        return explain_plan(plan)
    gradients = gradient_plans(plan.target, Needed(True, True, bias is not None))
    gradient = gradients.wgrad if pass_ == "weight_gradient" else gradients.dgrad
    gradient = gradient or gradients.fused
    assert gradient
    return explain_plan(gradient)


@overload
def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Survey": ...
@overload
def explain(
    input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any
) -> Explanation: ...
@functools.wraps(explain_call, assigned=["__doc__"])
def explain(*args: Any, **kwargs: Any) -> Any:
    is_model = args and callable(args[0])
    return survey(*args, **kwargs) if is_model else explain_call(*args, **kwargs)


def explain_plan(plan: Plan) -> Explanation:
    reasons = ["rung: named with kernel="] if plan.named else _why_this_rung(plan.follows or plan)
    if plan.follows:
        reasons.insert(0, f"length: it follows the choice for {plan.follows.problem.key}")
    template = SOURCES.get(plan.source, "it won when {problem} was tuned for the {source}")
    problem = "that length" if plan.follows else "this problem"
    why = template.format(problem=problem, source=plan.source)
    if plan.gpu and plan.source == "user's table":
        why += f" ({store.user_table(plan.gpu).path})"
    accuracy = IN_FP8 if plan.problem.precision == "fp8" else plan.rung.accuracy
    reasons.append(f"data: {GUARDED if plan.guarded else accuracy}")
    reasons += [f"fp8: not used, since {plan.why_not_fp8}"] * bool(plan.why_not_fp8)
    reasons.append(f"config: {why}")
    return Explanation(plan.problem.key, plan.rung.name, plan.config, plan.source, tuple(reasons))


def _why_this_rung(plan: Plan) -> list[str]:
    if plan.problem.precision == "fp8":
        return ["rung: the only one with an fp8 kernel"]
    if plan.problem.pass_ == "backward":
        return ["rung: the only one that gives all three gradients at once"]
    source, times = dispatch.gpu_times(core := core_of(plan.problem), plan.gpu)
    if not times:
        return ["rung: there are no times to compare, so the first that takes this dtype"]
    lines = [f"rung: the least time for a call, by the {source}"]
    for rung in registry.auto_for(core):
        if rung.name not in times:
            reason = dispatch.refusal(rung, core, plan.gpu) or "can run this, but does not suit it"
            lines.append(f"  {rung.name} {reason}")
            continue
        lines.append(f"  {rung.name}: {times[rung.name]:.3f} ms on the GPU")
        target = plan.target._replace(device=torch.device("meta"), kernel="auto")
        launches = make_plan(target, rung=rung).launches
        if (host_ms := launches * dispatch.HOST_MS_PER_LAUNCH) > times[rung.name]:
            lines[-1] += f", but about {host_ms:.3f} ms for the host to make {launches} launches"
        if rung.least_gain > 1:
            lines[-1] += f"; as a transform it must win by {rung.least_gain}x"
    return lines


class Row(NamedTuple):
    layer: str  # the innermost module that was running
    problem: str
    kernel: str  # a rung's name, or "torch"
    config: str
    reason: str
    fused: str = ""  # the steps of its epilogue
    unfused: str = ""  # under `compile`: the next elementwise step, and why it is not among them


class Survey(list[Row]):
    """A row for each call, in order. `print` shows it as a table."""

    gradients: "Survey"  # a row for each gradient of an input or a weight in a backward pass

    def __str__(self) -> str:
        ours = sum(row.kernel != "torch" for row in self)
        summary = f"{ours} of {len(self)} convolutions run on triton_conv's kernels."
        columns = {name: [getattr(row, name) for row in self] for name in Row._fields}
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        return (f"{tabulate(columns, 'keys', disable_numparse=True)}\n\n" if self else "") + summary


def _row(layer: str, plan: Plan) -> Row:
    reason = f"{'named' if plan.named else 'auto'}; config: {plan.source}"
    reason += f", for a length of {plan.follows.problem.W}" if plan.follows else ""
    reason += "; guarded" * plan.guarded
    reason += f"; not fp8, since {plan.why_not_fp8}" * bool(plan.why_not_fp8)
    return Row(layer, plan.problem.key, plan.rung.name, configs.label(plan.config), reason)


def _steps_of(plan: Plan) -> str:
    """Return the steps of a forward pass's epilogue, in order."""
    problem, (_, _, bias, *further) = plan.problem, plan.target.inputs
    norm = zip(Norm._fields[: 4 * problem.has_norm], further[problem.has_residual :], strict=False)
    steps = ["fp8 input"] * problem.is_quantized + ["upsampling"] * problem.upsamples
    steps += ["bias"] * (bias is not None) + [name for name, it in norm if it is not None]
    last = [*["residual"] * problem.has_residual, *filter(None, [problem.activation])]
    steps += reversed(last) if problem.residual_last else last
    steps += ["statistics"] * problem.has_moments
    steps += (
        ["group norm", *filter(None, [problem.next_norm.activation])] if problem.next_norm else []
    )
    return ", ".join(steps).replace("mean, variance, scale, shift", "norm")


def _callers() -> Iterator[Any]:
    """Yield the objects whose methods are running, the innermost first.

    Hooks would tell of the modules too, but torch.compile would compile the model again for them.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


def survey(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Survey:
    """Run the model once, with random values in place of what these kernels would compute."""
    owner = getattr(model, "__self__", model)
    names = {it: name for name, it in owner.named_modules()} if isinstance(owner, Module) else {}
    rows, trains = Survey(), torch.is_grad_enabled()
    rows.gradients = Survey()

    def layer_name(within: str = "") -> str:
        # A module with no name of its own, such as one made on the fly, takes its caller's.
        running = [it for it in _callers() if isinstance(it, Module)]
        path = next((names[it] for it in running if it in names), "").split(".")
        name = ".".join(it for it in (*path, within) if it and it != internals.COMPILED_MODULE)
        return name or next((type(it).__name__ for it in running), "")

    def note_ours(plan: Plan, inputs: Tensors, result: Tensor) -> bool:
        site = next((it for it in _callers() if isinstance(it, sites.Forward)), None)
        row = _row(layer_name(site.layer if site else ""), plan)
        is_forward = plan.core.pass_ == "forward"
        fused, unfused = _steps_of(plan) if is_forward else "", site.unfused if site else ""
        rows.append(row._replace(fused=fused, unfused=unfused))
        if trains and is_forward:
            with contextlib.suppress(Refusal):  # a gradient may not fit the workspace
                found = gradient_plans(plan.target, needed_by(inputs), plan.channels_last)
                plans = found.dgrad, found.wgrad, found.fused
                rows.gradients += [_row(row.layer, it) for it in plans if it]
        result.normal_()
        return False

    def note_torchs(x: torch.Tensor, w: torch.Tensor, bias: Any, *options: Any) -> None:
        found = enabled.plan_or_reason(enabled.settings_here(), x, w, bias, options[:6])
        if isinstance(found, str):
            shapes = f"{joined(x.shape)} * {joined(w.shape)}"
            rows.append(Row(layer_name(), shapes, "torch", "", found))

    with (
        internals.without_cuda_graphs(), unchanged(model),
        heard_by(note_ours), _TorchConvolutions(note_torchs),
    ):  # fmt: skip
        model(*args, **kwargs)
    return rows


class _TorchConvolutions(internals.PlainTensorMode):
    """Tells `note` the arguments of each convolution that reaches torch's operator."""

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code run as it does with no mode. Otherwise torch would run it eagerly."""
        return True

    def run(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func in internals.ATEN_CONVOLUTIONS:
            self._note(*args)
        elif func.namespace == "triton_conv" and args[0].is_meta:
            raise ValueError("explain needs the model on the device that will run it, not on meta")
        return func(*args, **kwargs)
