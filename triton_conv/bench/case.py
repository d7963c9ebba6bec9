"""A problem with its data, as rungs and baselines receive it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import triton_conv
from triton_conv.core.accuracy import BiasGradient, ErrorCheck, Reference, WeightGradient
from triton_conv.core.activations import activated
from triton_conv.core.geometry import Padding
from triton_conv.core.problem import Cost, Problem, adjoint, torch_call
from triton_conv.runtime.plan import given_config, make_plan
from triton_conv.runtime.target import target_of

Tensor = torch.Tensor
Call = Callable[..., Any]  # one whole convolution, ready to be timed; gives a tensor or several
Wrapper = Callable[[Any], Any]  # such as `torch.compile`


class Unavailable(Exception):
    """A contender cannot run here, or not on this problem. The message is the reason."""


def channels_last(tensor: Tensor) -> Tensor:
    """Return the tensor with its channels innermost in memory (NHWC), in any rank."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclasses.dataclass(frozen=True)
class Case:
    x: Tensor
    w: Tensor
    bias: Tensor | None
    problem: Problem
    dy: Tensor | None = None  # with it, the gradients are part of the work
    residual: Tensor | None = None

    @classmethod
    def random(
        cls, problem: Problem, device: str, bias: bool = False, seed: int = 0,
        backward: bool = False,
    ) -> "Case":  # fmt: skip
        """Draw N(0, 1) values, as the leaderboard does. Zeros would run faster than real data."""
        generator = torch.Generator(device).manual_seed(seed)
        draw = functools.partial(
            torch.randn, generator=generator, device=device, dtype=problem.dtype
        )
        x, w, b = draw(problem.input_shape), draw(problem.weight_shape), draw(problem.K)
        dy = draw(problem.output_shape) if backward or problem.pass_ == "weight_gradient" else None
        case = cls(x, w, b if bias else None, problem, dy)
        if problem.pass_ == "weight_gradient":
            case = WeightGradientCase(**vars(case))
        return case.channels_last() if problem.layout == "channels_last" else case

    def channels_last(self) -> "Case":
        tensors = {name: getattr(self, name) for name in ("x", "w", "dy", "residual")}
        moved: Any = {name: channels_last(it) for name, it in tensors.items() if it is not None}
        return dataclasses.replace(self, **moved)

    def with_epilogue(self, activation: str | None, residual: bool) -> "Case":
        """Add an epilogue to a forward pass. The residual is about as large as the outputs."""
        problem = dataclasses.replace(self.problem, activation=activation, has_residual=residual)
        generator, added = torch.Generator(self.x.device).manual_seed(1), None
        if residual:
            added = self.poisoned_output().normal_(std=problem.reduction**0.5, generator=generator)
        return dataclasses.replace(self, problem=problem, residual=added)

    @property
    def epilogue(self) -> list[str]:
        """The names of the epilogue's steps."""
        return [*["residual"] * self.problem.has_residual, *filter(None, [self.problem.activation])]

    @property
    def backward(self) -> bool:
        return self.dy is not None

    @property
    def is_plain(self) -> bool:
        """Whether it is a 2-D forward pass, which the rungs take as it is."""
        return self.problem.rank == 2 and not (
            self.problem.transposed or self.backward or self.epilogue
        )

    @property
    def key(self) -> str:
        """The problem's key, with the epilogue, and "backward" if the gradients are included."""
        *words, number_format, layout = self.problem.key.split()
        words += [*self.epilogue, *["backward"] * self.backward]
        return " ".join([*words, number_format, layout])

    @property
    def direct_cost(self) -> Cost:
        """The cost of all passes as direct convolutions, on the unit that the format allows."""
        p, passes = self.problem, 3 if self.backward else 1
        return Cost(passes * p.flops, passes * p.least_bytes, p.format.unit)

    @property
    def options(self) -> dict[str, Any]:
        return torch_call(self.problem)[1]

    def in_torch(self, wrap: Wrapper = lambda it: it) -> Call:
        """Return torch's own call. `wrap` may compile its function."""
        return self.calling(self.torch_function(), wrap)

    def torch_function(self) -> Callable[..., Tensor]:
        """Return torch's function of x, w and the bias. Uneven padding takes a padded copy."""
        (name, options), widths = torch_call(self.problem), self.problem.pad_widths
        convolve = functools.partial(getattr(F, name), **options)
        if not isinstance(options["padding"], Padding):
            return convolve
        if self.problem.transposed or min(widths) < 0:
            raise Unavailable("takes no such uneven padding")
        return lambda x, *operands: convolve(F.pad(x, widths), *operands, padding=0)

    def calling(self, convolve: Callable[..., Tensor], wrap: Wrapper = lambda it: it) -> Call:
        """Return the whole call around a function of x, w and the bias, with torch's epilogue."""

        def with_epilogue(*operands: Tensor) -> Tensor:
            y = convolve(*operands)
            y = y if self.residual is None else y + self.residual
            return activated(y, self.problem.activation)

        return self._call(wrap(with_epilogue if self.epilogue else convolve))

    def on_triton(self, kernel: str = "auto", **keywords: Any) -> Call:
        name, options = torch_call(self.problem)
        keywords |= options | {"kernel": kernel, "precision": self.problem.precision}
        if self.epilogue:
            keywords |= {"activation": self.problem.activation, "residual": self.residual}
        return self._call(functools.partial(getattr(triton_conv, name), **keywords))

    def convolve(self, kernel: str = "auto", **keywords: Any) -> Any:
        return self.on_triton(kernel, **keywords)()

    def _call(self, function: Callable[..., Tensor]) -> Call:
        """Bind the operands. The call returns the output and, given `dy`, the gradients too."""
        operands = [tensor for tensor in (self.x, self.w, self.bias) if tensor is not None]

        def forward_and_backward() -> tuple[Tensor, ...]:
            leaves = [tensor.detach().requires_grad_() for tensor in operands]
            # On this thread, whose cuDNN plans no other contender has chosen: see `Flags.run`.
            with torch.autograd.set_multithreading_enabled(False):
                y = function(*leaves)
                return y.detach(), *torch.autograd.grad(y, leaves, self.dy)

        return forward_and_backward if self.backward else functools.partial(function, *operands)

    def prepared(self, **keywords: Any) -> Call:
        """Return the same call as `on_triton`, with the weight already transformed."""
        keywords |= self.options | {"precision": self.problem.precision}
        layer = triton_conv.prepare(self.w, self.x.shape, self.bias, **keywords)
        return functools.partial(layer, self.x)

    def reference(self) -> Any:
        """Return the error check of what the calls return, for the data as it is now."""
        output = Reference(self.x, self.w, self.bias, self.problem, self.residual)
        if self.dy is None:
            return output
        of_input = Reference(self.dy, self.w, None, adjoint(self.problem))
        return ErrorChecks(
            {"output": output, "input's gradient": of_input} | self._checks_of_parameters()
        )

    def _checks_of_parameters(self) -> dict[str, Any]:
        assert self.dy is not None
        checks: dict[str, ErrorCheck] = {
            "weight's gradient": WeightGradient(self.x, self.dy, self.problem)
        }
        if self.bias is not None:
            checks["bias's gradient"] = BiasGradient(self.dy, self.problem)
        return checks

    def poisoned_output(self) -> Tensor:
        """Return an output full of NaN, so that an element which a kernel skips is noticed."""
        y = self.x.new_full(self.problem.output_shape, torch.nan)
        return channels_last(y) if self.problem.layout == "channels_last" and y.dim() > 3 else y

    def add_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y.add_(self.bias[:, None, None])


class WeightGradientCase(Case):
    """wgrad alone. Its calls return the weight's gradient, and the bias's if there is one."""

    dy: Tensor
    backward = is_plain = False

    def in_torch(self, wrap: Wrapper = lambda it: it) -> Call:
        p, needed = self.problem, (False, True, self.bias is not None)
        if p.padding != self.options["padding"]:
            raise Unavailable("takes no uneven padding in this pass")
        options = p.stride, p.padding, p.dilation, False, [0] * p.rank, p.groups
        backward = wrap(torch.ops.aten.convolution_backward)
        wanted = slice(1, 1 + sum(needed))  # of the gradients of x, w and the bias
        return lambda: backward(self.dy, self.x, self.w, [p.K], *options, needed)[wanted]

    def on_triton(self, kernel: str = "auto", **keywords: Any) -> Call:
        """Return the call. `kernel` may name the wgrad rung, or the fprop rung that has it."""
        x, problem = self.x, self.problem
        kernel = kernel.removesuffix("_weight_gradient").replace("direct", "implicit_gemm")
        given = given_config(kernel, keywords.get("config"), problem)
        plan = make_plan(target_of(problem, (x, self.dy, self.bias), self.w, kernel), given)

        def call() -> tuple[Tensor, ...]:
            db = None if self.bias is None else torch.empty_like(self.bias)
            dw = plan.run(x, self.dy, db, out=keywords.get("out"))
            return (dw,) if db is None else (dw, db)

        return call

    def reference(self) -> Any:
        return ErrorChecks(self._checks_of_parameters())

    def poisoned_output(self) -> Tensor:
        return torch.full_like(self.w, torch.nan)


@dataclasses.dataclass
class ErrorChecks:
    """The error checks of an output and its gradients, with the interface of a single one."""

    checks: dict[str, ErrorCheck]

    @property
    def exact(self) -> list[Tensor]:
        return [check.exact for check in self.checks.values()]

    def error(self, results: Sequence[Tensor]) -> float:
        errors = [check.error(y) for _, check, y in self._paired(results)]
        return float(torch.tensor(errors).max())  # which keeps a NaN

    def violation(self, results: Sequence[Tensor]) -> str | None:
        faults = ((name, check.violation(y)) for name, check, y in self._paired(results))
        return next((f"{name}: {fault}" for name, fault in faults if fault), None)

    def breach(self, results: Sequence[Tensor]) -> str | None:
        faults = ((name, check.breach(y)) for name, check, y in self._paired(results))
        return next((f"{name}: {fault}" for name, fault in faults if fault), None)

    def _paired(self, results: Sequence[Tensor]) -> Iterator[tuple[str, ErrorCheck, Tensor]]:
        for (name, check), y in zip(self.checks.items(), results, strict=True):
            y = y[:, None] if isinstance(check, BiasGradient) else y
            yield name, check, y if isinstance(check, Reference) else y[None]
