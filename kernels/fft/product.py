"""The sum over channels: at each frequency, one complex matrix product.

    Y[f, tile, k] = sum over c of X[f, tile, c] * conj(W[f, k, c])

That is four real products, and each of those is three in TF32.
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import cdiv
from triton_conv.kernels.common.floats import tf32_halves, three_products
from triton_conv.kernels.common.launching import Varying, options_of
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.fft.spectrum import empty_spectrum, in_cells, row_words

MOST_PLAIN_STEPS = 128  # the roundings of a longer sum could add up to more than the transform's


@triton.jit
def transposed_halves(block: tl.tensor) -> tl.tuple:
    """A dot's second operand, from its rows. There may be a first axis of frequencies."""
    high, low = tf32_halves(block)
    return tl.trans(high), tl.trans(low)


@triton.jit
def two_products(a: tl.tuple, b: tl.tuple, c: tl.tuple, d: tl.tuple) -> tl.tensor:
    """a b + c d, for (high, low) pairs. As in `three_products`, the small terms go first."""
    small = tl.dot(a[0], b[1], tl.dot(a[1], b[0]))
    small = tl.dot(c[0], d[1], tl.dot(c[1], d[0], small))
    return tl.dot(c[0], d[0], tl.dot(a[0], b[0], small))


@triton.jit
def complex_parts(words: tl.tensor) -> tl.tuple:
    return tl.split(words.reshape(words.shape[:-1] + [words.shape[-1] // 2, 2]))


@triton.jit
def conjugate_product(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """The real and the imaginary part of each row of conj(a) times each row of `b`."""
    b_re, b_im = complex_parts(b)
    if a.shape[-1] >= 32:
        a_re, a_im = complex_parts(a)
        a_re, a_im = tf32_halves(a_re), tf32_halves(a_im)
        b_re, b_im = transposed_halves(b_re), transposed_halves(b_im)
        re = two_products(a_re, b_re, a_im, b_im)
        im = two_products(a_re, b_im, (-a_im[0], -a_im[1]), b_re)
    else:  # `tl.dot` needs 16 terms, so the parts stay side by side, and `b` is turned by -i
        a, turned = tf32_halves(a), tl.join(b_im, -b_re).reshape(b.shape)
        re, im = (
            three_products(a, transposed_halves(b)),
            three_products(a, transposed_halves(turned)),
        )
    return re, im


@triton.jit
def product_of_step(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """[F, rows of a, rows of b], from two blocks of [F, rows, words]."""
    shape: tl.constexpr = (a.shape[0], a.shape[1], b.shape[1])
    if a.shape[0] == 1:  # only a two-dimensional dot gets Hopper's wide instructions
        a, b = a.reshape(a.shape[1:]), b.reshape(b.shape[1:])
    re, im = conjugate_product(a, b)
    return re.reshape(shape), im.reshape(shape)


@triton.jit(do_not_specialize=["tiles"])
def product_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, tiles: tl.tensor,
    C: tl.tensor, K: tl.constexpr, GROUPS: tl.constexpr,  # C and K of one group
    BLOCK_F: tl.constexpr, BLOCK_TILES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
    COMPENSATED: tl.constexpr,
) -> None:  # fmt: skip
    k_blocks, tile_blocks = tl.cdiv(K, BLOCK_K), tl.cdiv(tiles, BLOCK_TILES)
    program = tl.program_id(0)
    first_k = program % k_blocks * BLOCK_K
    first_tile = program // k_blocks % tile_blocks * BLOCK_TILES
    group = program // k_blocks // tile_blocks % GROUPS
    first_f = program // k_blocks // tile_blocks // GROUPS * BLOCK_F

    f = first_f + tl.arange(0, BLOCK_F)[:, None, None]
    k = first_k + tl.arange(0, BLOCK_K)[None, :, None]
    tile = first_tile + tl.arange(0, BLOCK_TILES)[None, :, None]
    x_ptr += f * row_words(tiles * GROUPS * C) + (tile * GROUPS + group) * C * 2  # [F, TILES, 1]
    w_ptr += f * row_words(GROUPS * K * C) + (group * K + k) * C * 2  # [F, K, 1]

    # A dot's first operand is split in registers and can stay there, but Hopper's wide instructions
    # need 64 rows of it. So the weight goes first, unless it has too few.
    SWAPPED: tl.constexpr = BLOCK_K < 64 and BLOCK_TILES >= 64
    zeros = tl.zeros((BLOCK_F, BLOCK_K, BLOCK_TILES), tl.float32)
    zeros = zeros.permute(0, 2, 1) if SWAPPED else zeros
    re, im, re_lost, im_lost = zeros, zeros, zeros, zeros
    for first in range(0, 2 * C, 2 * BLOCK_C):
        word = first + tl.arange(0, 2 * BLOCK_C)[None, None, :]
        exists = (word < 2 * C) | (C % BLOCK_C == 0)
        x = tl.load(x_ptr + word, mask=(tile < tiles) & exists, other=0.0)  # [F, TILES, C * 2]
        w = tl.load(w_ptr + word, mask=(k < K) & exists, other=0.0)  # [F, K, C * 2]
        # The sums stay outside the tensor cores, whose rounding would drift.
        step = product_of_step(x, w) if SWAPPED else product_of_step(w, x)
        if COMPENSATED:
            re, re_lost = add_compensated(re, re_lost, step[0])
            im, im_lost = add_compensated(im, im_lost, step[1])
        else:
            re, im = re + step[0], im + step[1]

    y = tl.join(re, -im) if SWAPPED else tl.join(re, im).permute(0, 2, 1, 3)
    word = 2 * first_k + tl.arange(0, 2 * BLOCK_K)[None, None, :]
    y = y.reshape(BLOCK_F, BLOCK_TILES, BLOCK_K * 2)
    y_ptr += in_cells(f, (tile * GROUPS + group) * K * 2 + word, tiles * GROUPS * K)
    tl.store(y_ptr, y, mask=(tile < tiles) & (word < 2 * K))


def multiply(
    x_spectrum: torch.Tensor, w_spectrum: torch.Tensor, tiles: int, groups: int, K: int, C: int,
    config: triton.Config,
) -> torch.Tensor:  # fmt: skip
    """The output's spectrum. K and C count the channels of one group."""
    y_spectrum = empty_spectrum(x_spectrum, tiles * groups * K, config.kwargs["T"])
    blocks = {name: size for name, size in config.kwargs.items() if name.startswith("BLOCK_")}
    programs = len(x_spectrum) // blocks["BLOCK_F"] * groups
    programs *= cdiv(tiles, blocks["BLOCK_TILES"]) * cdiv(K, blocks["BLOCK_K"])
    product_kernel[(programs,)](
        x_spectrum, w_spectrum, y_spectrum, Varying(tiles),
        C=C, K=K, GROUPS=groups, COMPENSATED=MOST_PLAIN_STEPS * blocks["BLOCK_C"] < C,
        **blocks, **options_of(config),
    )  # fmt: skip
    return y_spectrum
