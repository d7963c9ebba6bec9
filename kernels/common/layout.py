"""Loading and storing a block whose addresses Triton cannot see to be adjacent.

Triton spreads a block over threads along its contiguous axis. If it knows of none, Triton 3.6 takes
the first axis and later releases take the last. These helpers say which one is meant.
"""

import triton
import triton.language as tl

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
