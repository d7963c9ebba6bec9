"""Running a program with as little work on the host as Python allows.

The program is written out as one function with no loop and no lookup. For a single launch:

    def script(t0, t1, t2):
        b0 = t0.data_ptr()
        b1 = t1.data_ptr()
        b2 = t2.data_ptr()
        if (b0 | b1 | b2) % 16 or has_launch_hooks():
            return unusual(t0, t1, t2)
        stream = current_stream(device)
        c0(c1, c2, c3, stream, c4, b0, b1 + c5, b2, c6)

Each `c` is a constant of the program, such as a kernel, a side of its grid or an offset.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.runtime import internals
from triton_conv.runtime.compiling import WIDEST_LOAD, compile_all, variants_of
from triton_conv.runtime.program import Descriptor, Launch, Pointer, Program, leaves

KEPT_ENCODINGS = 64  # of one launch's descriptors. torch's allocator gives out the same addresses
STREAM = object()  # stands for the stream of a call
Tensors = Sequence[torch.Tensor | None]  # a call's inputs, and last its result


def misalignments_of(operands: Tensors) -> tuple[int, ...]:
    """Return their addresses modulo 16, or nothing in the usual case, where all are 0."""
    found = tuple(0 if it is None else it.data_ptr() % WIDEST_LOAD for it in operands)
    return found if any(found) else ()


@functools.lru_cache(1024)
def _bytecode(text: str, mode: str) -> CodeType:
    return compile(text, "<script>", mode)


def _descriptor_at(descriptor: Descriptor, address: int) -> Any:
    return descriptor.over(SimpleNamespace(dtype=descriptor.dtype, data_ptr=lambda: address))


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same strides over a copy of its memory. That works for an expanded tensor too."""
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(shape, strides)


def _copy_back(written: Any, result: Any) -> None:
    if written is not result:
        result.copy_(written)


class Replay:
    """Call `run` with the operands, while their device is current. It keeps none of them."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device = program, device
        self._allocate = internals.allocator(device)
        self._scripts: dict[tuple[tuple[int, ...], bool], Callable[..., None]] = {}
        # The first usual call puts its script here, so that later ones go straight to it.
        self.run: Callable[..., None] = self._interpret if INTERPRETED else self._find_script

    def _aligned(self, operands: Tensors) -> Tensors:
        """Copy each tensor that TMA reads and whose address is not aligned."""
        steps = self._program.steps
        described = {it.buffer for step in steps for it in leaves(step.args, Descriptor)}
        return [
            _moved(it) if it is not None and i in described and it.data_ptr() % WIDEST_LOAD else it
            for i, it in enumerate(operands)
        ]

    def _interpret(self, *given: torch.Tensor | None) -> None:
        operands = self._aligned(given)
        workspace = self._allocate((self._program.workspace_bytes,), (1,), torch.uint8)
        for step in self._program.steps:
            step.run((*operands, workspace, *self._program.constants))
        _copy_back(operands[-1], given[-1])

    def _find_script(self, *given: torch.Tensor | None) -> None:
        operands = self._aligned(given) if misalignments_of(given) else given
        key = misalignments_of(operands), internals.has_launch_hooks()
        if key not in self._scripts:
            self._scripts[key] = self._write_script(operands, *key)
            if not any(key):
                self.run = self._scripts[key]
        self._scripts[key](*operands)
        _copy_back(operands[-1], given[-1])

    def _write_script(
        self, operands: Tensors, misalignments: tuple[int, ...], hooks: bool
    ) -> Callable[..., None]:
        program, count = self._program, len(operands)
        variants = variants_of(program, misalignments)
        compiled = compile_all(variants, self._device)
        kernels = (compiled[it.key] for it in variants)
        names: dict[str, Any] = {
            "has_launch_hooks": internals.has_launch_hooks,
            "current_stream": internals.current_stream,
            "device": self._device.index,
            "allocate": self._allocate,
            "uint8": torch.uint8,
            "constants": program.constants,
            "unusual": self._find_script,
            # A launch takes a raw handle, and Triton unloads a kernel once its object has died.
            "compiled": compiled,
        }

        def constant(value: Any) -> str:
            """Name a constant. No size is written out, so all sizes share the text."""
            names[name := f"c{len(names)}"] = value
            return name

        def expression(value: Any) -> str | None:
            """Return the text for a value that changes from call to call, or else None."""
            if isinstance(value, tuple):
                parts = [*map(expression, value)]
                return f"({listed(value, parts)},)" if any(parts) else None
            if not isinstance(value, Pointer):
                return "stream" if value is STREAM else None
            if value.buffer > count:
                return constant(program.constants[value.buffer - count - 1].data_ptr())
            address = f"b{value.buffer}" + (f" + {constant(value.offset)}" if value.offset else "")
            if isinstance(value, Descriptor):
                return f"{constant(functools.partial(_descriptor_at, value))}({address})"
            return address

        def listed(values: Sequence[Any], parts: Iterable[str | None]) -> str:
            return ", ".join([part or constant(it) for it, part in zip(values, parts, strict=True)])

        tensors = ", ".join(f"t{i}" for i in range(count))
        present = [i for i, tensor in enumerate(operands) if tensor is not None]
        lines = [f"b{i} = t{i}.data_ptr()" for i in present]
        if not (misalignments or hooks):
            addresses = " | ".join(f"b{i}" for i in present)
            lines += [f"if ({addresses}) % {WIDEST_LOAD} or has_launch_hooks():"]
            lines += [f"    return unusual({tensors})"]
        if program.workspace_bytes:
            # It is freed on return. torch hands it on only to later work on the same stream.
            lines += [f"workspace = allocate({constant((program.workspace_bytes,))}, (1,), uint8)"]
            lines += [f"b{count} = workspace.data_ptr()"]
        lines += ["stream = current_stream(device)"]
        for step in program.steps:
            if not isinstance(step, Launch):
                workspace = "workspace" if program.workspace_bytes else "None"
                lines += [f"{constant(step.run)}(({tensors}, {workspace}, *constants))"]
                continue
            kernel: Any = next(kernels)
            run, args = (
                (kernel[step.grid], step.args)
                if hooks
                else internals.direct_launch(kernel, step.grid, STREAM, step.args)
            )
            arguments = listed(args, map(expression, args))
            pointers = leaves(step.args)
            if any(isinstance(it, Descriptor) for it in pointers) and not hooks:
                encode, run = internals.encoder_and_launcher(run)
                used = {f"b{it.buffer}" for it in pointers if it.buffer <= count}
                varying = ", ".join(["stream", *sorted(used)])
                encoder = f"lambda {varying}: {constant(encode)}({arguments})"
                encoded = eval(_bytecode(encoder, "eval"), names)
                arguments = f"*{constant(functools.lru_cache(KEPT_ENCODINGS)(encoded))}({varying})"
            lines += [f"{constant(run)}({arguments})"]
        exec(_bytecode("\n    ".join([f"def script({tensors}):", *lines]), "exec"), names)
        return names.pop("script")
