"""A complex FFT of 4096 points that never leaves the SM.

It is the polyphase idea again: 4096 = 16 * 16 * 16, so three rounds of 16-point transforms do it.
Each of 256 threads holds 16 points. They are one `Complex`, whose `re` and `im` are tuples of 16
blocks of [256]. Point 256 * i + t is thread t's entry i. A round is then plain arithmetic on
registers. Between the rounds, the threads exchange their points through shared memory.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.args import Complex

POINTS, THREADS = tl.constexpr(4096), tl.constexpr(256)
COSINES = tl.constexpr(tuple(math.cos(math.pi * i / 8) for i in range(10)))
SINES = tl.constexpr(tuple(math.sin(math.pi * i / 8) for i in range(10)))


@functools.cache
def twiddle_table(device: torch.device) -> torch.Tensor:
    """Return the twiddles that follow the first two rounds, as `load_points` reads them."""
    thread = torch.arange(THREADS.value, dtype=torch.float64, device="cpu")
    turns = torch.stack([thread / 4096, thread % 16 / 256])[:, None, :] * thread[:16, None]
    angle = -2 * math.pi * turns.view(2, 8, 2, -1).mT  # [round, pair of entries, thread, entry]
    return torch.stack([angle.cos(), angle.sin()], dim=-1).float().contiguous().to(device)


@triton.jit
def entry(z: Complex, i: tl.constexpr) -> Complex:
    return Complex(z.re[i], z.im[i])


@triton.jit
def appended(z: Complex, point: Complex) -> Complex:
    return Complex(z.re + (point.re,), z.im + (point.im,))


@triton.jit
def pair_offsets(pair: tl.constexpr) -> tl.tensor:
    """Return [thread, entry, re or im]. In memory, two of a thread's points share 16 bytes."""
    return (tl.arange(0, THREADS)[:, None] + pair * THREADS) * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def load_points(ptr: tl.tensor) -> Complex:
    re, im = (), ()
    for pair in tl.static_range(8):
        two_re, two_im = tl.split(tl.load(ptr + pair_offsets(pair)).reshape(THREADS, 2, 2))
        re, im = re + tl.split(two_re), im + tl.split(two_im)
    return Complex(re, im)


@triton.jit
def store_points(ptr: tl.tensor, z: Complex) -> None:
    for pair in tl.static_range(8):
        a, b = entry(z, 2 * pair), entry(z, 2 * pair + 1)
        four = tl.join(tl.join(a.re, b.re), tl.join(a.im, b.im))
        tl.store(ptr + pair_offsets(pair), four.reshape(THREADS, 4))


@triton.jit
def multiplied(z: Complex, re: tl.tensor, im: tl.tensor) -> Complex:
    return Complex(z.re * re - z.im * im, z.re * im + z.im * re)


@triton.jit
def transform_4(z: Complex, FIRST: tl.constexpr) -> Complex:
    """Transform every fourth point from FIRST on. The factors are 1, -i, -1 and i, so it adds."""
    a, b, c, d = entry(z, FIRST), entry(z, FIRST + 4), entry(z, FIRST + 8), entry(z, FIRST + 12)
    even, even_gap = Complex(a.re + c.re, a.im + c.im), Complex(a.re - c.re, a.im - c.im)
    odd, odd_gap = Complex(b.re + d.re, b.im + d.im), Complex(b.re - d.re, b.im - d.im)
    re = even.re + odd.re, even_gap.re + odd_gap.im, even.re - odd.re, even_gap.re - odd_gap.im
    im = even.im + odd.im, even_gap.im - odd_gap.re, even.im - odd.im, even_gap.im + odd_gap.re
    return Complex(re, im)


@triton.jit
def transform_16(z: Complex) -> Complex:
    """Take the points as a 4 x 4 matrix: transform its columns, twiddle, and transform its rows."""
    turned, result = Complex((), ()), Complex((), ())
    for column in tl.static_range(4):
        four = transform_4(z, column)
        for f in tl.static_range(4):
            point = entry(four, f)
            if column * f != 0:
                point = multiplied(point, COSINES[column * f], -SINES[column * f])
            turned = appended(turned, point)
    rows = Complex((), ())
    for f in tl.static_range(4):
        row = transform_4(turned, f)
        rows = Complex(rows.re + row.re, rows.im + row.im)
    for f in tl.static_range(16):
        result = appended(result, entry(rows, f % 4 * 4 + f // 4))
    return result


@triton.jit
def exchanged(blocks: tl.tuple, ROUND: tl.constexpr) -> tl.tuple:
    """Move real or imaginary parts so that each thread has the next round's 16 points."""
    for _ in tl.static_range(4):
        pairs = ()
        for i in tl.static_range(len(blocks) // 2):
            pairs += (tl.join(blocks[i], blocks[i + len(blocks) // 2]),)
        blocks = pairs

    cube = blocks[0].reshape(16, 16, 16)  # [a thread's high digit, its low digit, entry]
    cube = cube.permute(2, 1, 0) if ROUND == 0 else cube.permute(2, 0, 1)

    blocks = (cube.reshape(THREADS, 2, 2, 2, 2),)
    for _ in tl.static_range(4):
        lows, highs = (), ()
        for i in tl.static_range(len(blocks)):
            low, high = tl.split(blocks[i])
            lows, highs = lows + (low,), highs + (high,)
        blocks = lows + highs
    return blocks


@triton.jit
def transform(z: Complex, twiddles_ptr: tl.tensor) -> Complex:
    """Return the 4096-point DFT. Frequency 256 * i + t is thread t's entry i, as a point was."""
    for ROUND in tl.static_range(2):
        z, twiddles = transform_16(z), load_points(twiddles_ptr + ROUND * 2 * POINTS)
        turned = Complex(z.re[:1], z.im[:1])  # its factor is 1
        for i in tl.static_range(1, 16):
            turned = appended(turned, multiplied(entry(z, i), twiddles.re[i], twiddles.im[i]))
        z = Complex(exchanged(turned.re, ROUND), exchanged(turned.im, ROUND))
    return transform_16(z)
