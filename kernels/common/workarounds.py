"""Ways around the quirks of Triton's compiler and of its interpreter, in releases 3.6 to 3.9."""

from collections.abc import Iterable

import triton
import triton.language as tl

IN_INTERPRETER = tl.constexpr(triton.knobs.runtime.interpret)
# Triton spreads a block over threads along its contiguous axis. If it knows of none, Triton 3.6
# takes the first axis and later releases take the last. `gather` and `scatter` say which is meant.
FIRST_AXIS_WINS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def gather(
    rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, ALONG_ROWS: tl.constexpr
) -> tl.tensor:
    """Load from rows[:, None] + columns[None, :]. The branches differ in layout, not in value."""
    if ALONG_ROWS == FIRST_AXIS_WINS:
        block = tl.load(rows[:, None] + columns[None, :], mask=mask, other=0.0)
    else:
        block = tl.load(rows[None, :] + columns[:, None], mask=mask.T, other=0.0).T
    return block


@triton.jit
def scatter(rows: tl.tensor, columns: tl.tensor, block: tl.tensor, mask: tl.tensor) -> None:
    """Store to rows[:, None] + columns[None, :], neighbouring threads taking neighbouring rows."""
    if FIRST_AXIS_WINS:
        tl.store(rows[:, None] + columns[None, :], block, mask=mask)
    else:
        tl.store(rows[None, :] + columns[:, None], block.T, mask=mask.T)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return an fp32 block of zeros. `tl.zeros` refuses the fields of a record as its shape."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.constexpr_function
def fills(block: int, size: int) -> bool:
    """Return whether whole blocks fill the size. The interpreter has no `%` by a block's shape."""
    return size // block * block == size


@triton.jit
def fma_here(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return `tl.fma`, as an instruction that the compiler may not move past the next `tl.dot`."""
    if IN_INTERPRETER:
        return tl.fma(a, b, c)
    else:
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, is_pure=False, pack=1
        )


@triton.jit
def as_bound(scalar: tl.tensor) -> tl.tensor:
    """Return a scalar of the kernel in a form to which Triton 3.6's interpreter can loop."""
    if IN_INTERPRETER:
        return scalar.handle.data.item()
    else:
        return scalar


def loop_bound(value: int) -> int:
    """Return a kernel argument in a form to which Triton 3.6's interpreter can loop."""
    return tl.constexpr(value) if IN_INTERPRETER.value else value


def constants(values: Iterable[int]) -> tuple[int, ...]:
    """Return a compile-time tuple that also suits a function which takes run-time ones."""
    return tuple(values) if IN_INTERPRETER.value else tl.constexpr(tuple(values))


def each_constant(values: Iterable[int]) -> tuple[int, ...]:
    """Return a tuple of compile-time values, for a field of a run-time record."""
    return tuple(map(tl.constexpr, values))
