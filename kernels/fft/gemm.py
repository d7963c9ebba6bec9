"""The sum over channels: at each frequency, one complex GEMM.

    Y[f, tile, k] = sum over c of X[f, tile, c] * conj(W[f, k, c])

That is four real GEMMs, and each of those is three MMAs on TF32 parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import cdiv
from triton_conv.kernels.common.args import Complex, Varying
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.common.scaling import Parts, tf32_parts, three_mmas
from triton_conv.kernels.common.workarounds import zeros
from triton_conv.kernels.fft.spectrum import empty_spectrum, in_cells, row_words

MOST_PLAIN_ITERATIONS = 128  # a longer sum's roundings could add up to more than the transform's


class GemmBlocks(NamedTuple):
    """The config's BLOCK_F, BLOCK_TILES, BLOCK_K and BLOCK_C."""

    f: int
    tiles: int
    k: int
    c: int


def gemm_blocks(config: triton.Config) -> GemmBlocks:
    return GemmBlocks(*(config.kwargs[f"BLOCK_{axis}"] for axis in ("F", "TILES", "K", "C")))


@triton.jit
def transposed_parts(block: tl.tensor) -> Parts:
    """Make a dot's second operand from its rows. There may be a first axis of frequencies."""
    parts = tf32_parts(block)
    return Parts(tl.trans(parts.high), tl.trans(parts.low))


@triton.jit
def six_mmas(a: Parts, b: Parts, c: Parts, d: Parts) -> tl.tensor:
    """Return a @ b + c @ d. As in `three_mmas`, the small terms go first."""
    small = tl.dot(a.high, b.low, tl.dot(a.low, b.high))
    small = tl.dot(c.high, d.low, tl.dot(c.low, d.high, small))
    return tl.dot(c.high, d.high, tl.dot(a.high, b.high, small))


@triton.jit
def real_and_imaginary(words: tl.tensor) -> tl.tuple:
    return tl.split(words.reshape(words.shape[:-1] + [words.shape[-1] // 2, 2]))


@triton.jit
def conjugate_product(a: tl.tensor, b: tl.tensor) -> Complex:
    """Return each row of conj(a) times each row of `b`, for two blocks of [F, rows, words]."""
    shape: tl.constexpr = (a.shape[0], a.shape[1], b.shape[1])
    if a.shape[0] == 1:  # only a two-dimensional dot gets Hopper's wide instructions
        a, b = a.reshape(a.shape[1:]), b.reshape(b.shape[1:])
    b_re, b_im = real_and_imaginary(b)
    if a.shape[-1] >= 32:
        a_re, a_im = real_and_imaginary(a)
        a_re, a_im = tf32_parts(a_re), tf32_parts(a_im)
        b_re, b_im = transposed_parts(b_re), transposed_parts(b_im)
        re = six_mmas(a_re, b_re, a_im, b_im)
        im = six_mmas(a_re, b_im, Parts(-a_im.high, -a_im.low), b_re)
    else:  # `tl.dot` needs 16 terms, so re and im stay side by side, and it takes b and -i * b
        a, turned = tf32_parts(a), tl.join(b_im, -b_re).reshape(b.shape)
        re, im = three_mmas(a, transposed_parts(b)), three_mmas(a, transposed_parts(turned))
    return Complex(re.reshape(shape), im.reshape(shape))


@triton.jit(do_not_specialize=["tiles"])
def complex_gemm_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, tiles: tl.tensor,
    C: tl.tensor, K: tl.constexpr, GROUPS: tl.constexpr,  # C and K of one group
    BLOCK: tl.constexpr, COMPENSATED: tl.constexpr,
) -> None:  # fmt: skip
    k_blocks, tile_blocks = tl.cdiv(K, BLOCK.k), tl.cdiv(tiles, BLOCK.tiles)
    program = tl.program_id(0)
    first_k = program % k_blocks * BLOCK.k
    first_tile = program // k_blocks % tile_blocks * BLOCK.tiles
    group = program // k_blocks // tile_blocks % GROUPS
    first_f = program // k_blocks // tile_blocks // GROUPS * BLOCK.f

    f = first_f + tl.arange(0, BLOCK.f)[:, None, None]
    k = first_k + tl.arange(0, BLOCK.k)[None, :, None]
    tile = first_tile + tl.arange(0, BLOCK.tiles)[None, :, None]
    x_ptr += f * row_words(tiles * GROUPS * C) + (tile * GROUPS + group) * C * 2  # [F, TILES, 1]
    w_ptr += f * row_words(GROUPS * K * C) + (group * K + k) * C * 2  # [F, K, 1]

    # A dot's first operand is split in registers and can stay there, but Hopper's wide instructions
    # need 64 rows of it. So the weight goes first, unless it has too few.
    SWAPPED: tl.constexpr = BLOCK.k < 64 and BLOCK.tiles >= 64
    nothing = zeros(BLOCK.k, BLOCK.tiles)[None, :, :].broadcast_to(BLOCK.f, BLOCK.k, BLOCK.tiles)
    nothing = nothing.permute(0, 2, 1) if SWAPPED else nothing
    re, im, re_lost, im_lost = nothing, nothing, nothing, nothing
    for first in range(0, 2 * C, 2 * BLOCK.c):
        word = first + tl.arange(0, 2 * BLOCK.c)[None, None, :]
        exists = (word < 2 * C) | (C % BLOCK.c == 0)
        x = tl.load(x_ptr + word, mask=(tile < tiles) & exists, other=0.0)  # [F, TILES, C * 2]
        w = tl.load(w_ptr + word, mask=(k < K) & exists, other=0.0)  # [F, K, C * 2]
        # The accumulators are promoted, because the tensor cores' own rounding would drift.
        product = conjugate_product(x, w) if SWAPPED else conjugate_product(w, x)
        if COMPENSATED:
            re, re_lost = add_compensated(re, re_lost, product.re)
            im, im_lost = add_compensated(im, im_lost, product.im)
        else:
            re, im = re + product.re, im + product.im

    # Swapped, the sum is of conj(X) * W, which is the conjugate of Y.
    y = tl.join(re, -im) if SWAPPED else tl.join(re, im).permute(0, 2, 1, 3)
    word = 2 * first_k + tl.arange(0, 2 * BLOCK.k)[None, None, :]
    y = y.reshape(BLOCK.f, BLOCK.tiles, BLOCK.k * 2)
    y_ptr += in_cells(f, (tile * GROUPS + group) * K * 2 + word, tiles * GROUPS * K)
    tl.store(y_ptr, y, mask=(tile < tiles) & (word < 2 * K))


def multiply_spectra(
    x_spectrum: Tensor, w_spectrum: Tensor, tiles: int, groups: int, K: int, C: int,
    config: triton.Config,
) -> Tensor:  # fmt: skip
    """Return the output's spectrum. K and C count the channels of one group."""
    y_spectrum = empty_spectrum(x_spectrum, tiles * groups * K, config.kwargs["T"])
    blocks = gemm_blocks(config)
    programs = len(x_spectrum) // blocks.f * groups * cdiv(tiles, blocks.tiles) * cdiv(K, blocks.k)
    complex_gemm_kernel[(programs,)](
        x_spectrum, w_spectrum, y_spectrum, Varying(tiles), C=C, K=K, GROUPS=groups, BLOCK=blocks,
        COMPENSATED=MOST_PLAIN_ITERATIONS * blocks.c < C, **options_of(config),
    )  # fmt: skip
    return y_spectrum
