"""The three small transforms of F(4, 3), which makes 4 outputs of a 3-tap filter with 6 products.

    y = A^T ((G g) * (B^T d))

Each product belongs to one of the points 0, +a, -a, +b, -b and infinity. By analogy with the FFT,
a pair of points, one for each axis, is called a *frequency*.

The transforms work on tuples. Each member is a block that holds one position of many tiles and
channels, so a thread transforms its own values, and exchanges none.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.scaling import magnitude

# About half the error of the usual 1 and 2. Their few bits make B^T and A^T exact in fp32.
A = tl.constexpr(5 / 8)
B = tl.constexpr(3 / 2)
A2 = tl.constexpr(A.value**2)
B2 = tl.constexpr(B.value**2)


@triton.jit
def plus_and_minus(even: tl.tensor, odd: tl.tensor, POINT: tl.constexpr) -> tl.tuple:
    """Evaluate a polynomial at a point and at its negative, from its even and odd powers."""
    return even + odd * POINT, even - odd * POINT


@triton.jit
def input_transform(d: tl.tuple) -> tl.tuple:
    """B^T: from 6 inputs to the 6 points."""
    at_zero = d[4] - d[2] * (A2 + B2) + d[0] * (A2 * B2)
    at_a = plus_and_minus(d[4] - d[2] * B2, d[3] - d[1] * B2, A)
    at_b = plus_and_minus(d[4] - d[2] * A2, d[3] - d[1] * A2, B)
    at_infinity = d[5] - d[3] * (A2 + B2) + d[1] * (A2 * B2)
    return at_zero, at_a[0], at_a[1], at_b[0], at_b[1], at_infinity


@triton.jit
def weight_transform(g: tl.tuple) -> tl.tuple:
    """G: from 3 taps to the 6 points. It takes on all the divisions of the interpolation."""
    OVER_A: tl.constexpr = 1 / (2 * A2 * (A2 - B2))
    OVER_B: tl.constexpr = 1 / (2 * B2 * (B2 - A2))
    at_a = plus_and_minus((g[0] + g[2] * A2) * OVER_A, g[1], A * OVER_A)
    at_b = plus_and_minus((g[0] + g[2] * B2) * OVER_B, g[1], B * OVER_B)
    return g[0] * (1 / (A2 * B2)), at_a[0], at_a[1], at_b[0], at_b[1], g[2]


@triton.jit
def output_transform(m: tl.tuple) -> tl.tuple:
    """A^T: from the 6 points to 4 outputs. Output i is the sum of point**i * m."""
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        odd_a * A + odd_b * B,
        even_a * A2 + even_b * B2,
        m[5] + odd_a * (A2 * A) + odd_b * (B2 * B),
    )


@triton.jit
def along_rows(TRANSFORM: tl.constexpr, matrix: tl.tuple, LENGTH: tl.constexpr) -> tl.tuple:
    """Transform each row of a matrix, and transpose it. It is a flat tuple, row after row."""
    rows, transposed = (), ()
    for first in tl.static_range(0, len(matrix), LENGTH):
        rows += TRANSFORM(matrix[first : first + LENGTH])
    COLUMNS: tl.constexpr = len(rows) * LENGTH // len(matrix)
    for column in tl.static_range(COLUMNS):
        transposed += rows[column::COLUMNS]
    return transposed


@triton.jit
def along_both_axes(TRANSFORM: tl.constexpr, square: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    """Apply a transform to the rows and then to the columns, and transpose the result back."""
    return along_rows(TRANSFORM, along_rows(TRANSFORM, square, SIDE), SIDE)


@triton.jit
def amax_of(blocks: tl.tuple) -> tl.tensor:
    """Return the largest `magnitude` that any of the blocks has, element by element."""
    amax = magnitude(blocks[0])
    for i in tl.static_range(1, len(blocks)):
        amax = tl.maximum(amax, magnitude(blocks[i]))
    return amax


@triton.jit
def stack_four(blocks: tl.tuple) -> tl.tensor:
    """Do `torch.stack` along a new last axis. Each value stays in its thread."""
    pairs = tl.join(tl.join(blocks[0], blocks[2]), tl.join(blocks[1], blocks[3]))
    return pairs.reshape(blocks[0].shape + [4])
