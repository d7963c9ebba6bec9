"""The sum over channels: at each frequency, one complex matrix product.

    Y[f, tile, k] = sum over c of X[f, tile, c] * conj(W[f, k, c])

With real and imaginary parts side by side, the real part of Y is a plain product of the rows of X
and W. The imaginary part is the same product, with X turned by -i.
"""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import tf32_halves
from triton_conv.kernels.common.launching import Varying, options_of
from triton_conv.kernels.fft.spectrum import empty_spectrum, in_cells, row_words
from triton_conv.problem import cdiv


@triton.jit
def times_transposed(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """[F, M, depth] times [F, N, depth] -> [F, M, N], as three TF32 products."""
    F: tl.constexpr = a.shape[0]
    if F == 1:  # only a two-dimensional dot gets Hopper's wide instructions
        a, b = a.reshape(a.shape[1], a.shape[2]), b.reshape(b.shape[1], b.shape[2]).T
    else:
        b = b.permute(0, 2, 1)
    a_high, a_low = tf32_halves(a)
    b_high, b_low = tf32_halves(b)
    product = tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
    return product.reshape(F, product.shape[-2], product.shape[-1])


@triton.jit(do_not_specialize=["tiles"])
def product_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, tiles: tl.tensor,
    C: tl.tensor, K: tl.constexpr, GROUPS: tl.constexpr,  # C and K of one group
    BLOCK_F: tl.constexpr, BLOCK_TILES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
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

    acc = tl.zeros((BLOCK_F, BLOCK_K, BLOCK_TILES * 2), tl.float32)  # real and imaginary alternate
    for first in range(0, 2 * C, 2 * BLOCK_C):
        word = first + tl.arange(0, 2 * BLOCK_C)[None, None, :]
        exists = (word < 2 * C) | (C % BLOCK_C == 0)
        x = tl.load(x_ptr + word, mask=(tile < tiles) & exists, other=0.0)  # [F, TILES, C * 2]
        w = tl.load(w_ptr + word, mask=(k < K) & exists, other=0.0)  # [F, K, C * 2]
        x_re, x_im = tl.split(x.reshape(BLOCK_F, BLOCK_TILES, BLOCK_C, 2))
        turned = tl.join(x_im, -x_re).reshape(x.shape)
        both = tl.join(x, turned).permute(0, 1, 3, 2).reshape(BLOCK_F, BLOCK_TILES * 2, BLOCK_C * 2)
        # The weight goes first: that operand is split in registers and can stay there. But Hopper's
        # wide instructions need 64 rows of it, so with fewer output channels the tiles go first.
        if BLOCK_K < 64 and BLOCK_TILES * 2 >= 64:
            acc += times_transposed(both, w).permute(0, 2, 1)
        else:
            acc += times_transposed(w, both)

    y = acc.reshape(BLOCK_F, BLOCK_K, BLOCK_TILES, 2).permute(0, 2, 1, 3)
    word = 2 * first_k + tl.arange(0, 2 * BLOCK_K)[None, None, :]
    y = y.reshape(BLOCK_F, BLOCK_TILES, BLOCK_K * 2)
    y_ptr += in_cells(f, (tile * GROUPS + group) * K * 2 + word, tiles * GROUPS * K)
    tl.store(y_ptr, y, mask=(tile < tiles) & (word < 2 * K))


def multiply(
    x_spectrum: torch.Tensor, w_spectrum: torch.Tensor, tiles: int, groups: int, K: int, C: int,
    config: triton.Config, kernel: triton.KernelInterface = product_kernel,
) -> torch.Tensor:  # fmt: skip
    """The output's spectrum. K and C count the channels of one group."""
    y_spectrum = empty_spectrum(x_spectrum, tiles * groups * K, config.kwargs["T"])
    blocks = {name: size for name, size in config.kwargs.items() if name.startswith("BLOCK_")}
    programs = len(x_spectrum) // blocks["BLOCK_F"] * groups
    programs *= cdiv(tiles, blocks["BLOCK_TILES"]) * cdiv(K, blocks["BLOCK_K"])
    kernel[(programs,)](
        x_spectrum, w_spectrum, y_spectrum, Varying(tiles),
        C=C, K=K, GROUPS=groups, **blocks, **options_of(config),
    )  # fmt: skip
    return y_spectrum
