"""Running a program with as little work on the host as Python allows.

All the arguments of all its launches stand in one list. A call puts its own addresses and stream
at the front of that list, and each launch picks its arguments out by position.
"""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from triton_conv.registry import INTERPRETED
from triton_conv.runtime import internals
from triton_conv.runtime.compiling import WIDEST_LOAD, compile_all, variants_of
from triton_conv.runtime.internals import current_stream, has_launch_hooks
from triton_conv.runtime.program import Launch, Pointer, Program, leaves

STREAM, BUFFERS = object(), object()  # they stand for what only a call knows
Operands = Sequence[torch.Tensor | None]


def addresses_of(operands: Operands) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in operands]


def misalignments_of(addresses: Sequence[int]) -> tuple[int, ...]:
    """Empty in the usual case, where every operand can be read with the widest loads."""
    if math.gcd(WIDEST_LOAD, *addresses) == WIDEST_LOAD:
        return ()
    return tuple(address % WIDEST_LOAD for address in addresses)


class Script:
    """A program with its compiled kernels, for one alignment of the operands."""

    def __init__(
        self, program: Program, device: torch.device, misalignments: Sequence[int], hooks: bool
    ) -> None:
        variants = variants_of(program, misalignments)
        compiled = compile_all(variants, device)
        kernels = (compiled[variant.key] for variant in variants)

        places = (it for launch in program.launches for it in leaves(launch.args))
        self.pointers = {(it.buffer, it.offset): 0 for it in places}
        self.pointers = {place: position for position, place in enumerate(self.pointers)}
        self.fixed: list[Any] = []  # what follows the pointers, the stream and the buffers
        self.tuples: list[tuple[int, Callable[..., Any]]] = []  # arguments that hold pointers
        self.steps: list[tuple[Callable[..., None], Callable[..., Any]]] = []
        for step in program.steps:
            if not isinstance(step, Launch):
                run, args = step.run, (BUFFERS,)
            elif hooks:
                run, args = next(kernels)[step.grid], step.args
            else:
                run, args = internals.direct_launch(next(kernels), step.grid, STREAM, step.args)
            self.steps.append((run, self._picker(args)))

    def _picker(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        first, *others = map(self._position, args)
        return itemgetter(first, *others) if others else lambda values: (values[first],)

    def _position(self, value: Any) -> int:
        if isinstance(value, Pointer):
            return self.pointers[value.buffer, value.offset]
        if value is STREAM or value is BUFFERS:
            return len(self.pointers) + (value is BUFFERS)
        picker = self._picker(value) if any(leaves(value)) else None
        self.fixed.append(value)
        position = len(self.pointers) + 1 + len(self.fixed)
        if picker:
            self.tuples.append((position, picker))
        return position


class Replay:
    """Call it with the operands, while their device is current. It holds no tensor of a call."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device, self._index = program, device, device.index
        self._allocate = internals.allocator(device)
        self._workspace = (program.workspace_bytes,), (1,), torch.uint8
        self._constants = addresses_of(program.constants)
        self._scripts: dict[tuple[tuple[int, ...], bool], Script] = {}

    def __call__(self, *operands: torch.Tensor | None) -> None:
        program = self._program
        # torch's allocator hands this memory on only to later work on the same stream.
        workspace = self._allocate(*self._workspace) if program.workspace_bytes else None
        buffers = *operands, workspace
        if INTERPRETED:
            for step in program.steps:
                step.run(buffers + program.constants)
            return

        addresses = addresses_of(buffers)
        key = misalignments_of(addresses), has_launch_hooks()
        if (script := self._scripts.get(key)) is None:
            script = self._scripts[key] = Script(program, self._device, *key)
        addresses += self._constants
        values: list[Any] = [addresses[buffer] + offset for buffer, offset in script.pointers]
        values += current_stream(self._index), buffers + program.constants
        values += script.fixed
        for position, pick in script.tuples:
            values[position] = pick(values)
        for run, pick in script.steps:
            run(*pick(values))
