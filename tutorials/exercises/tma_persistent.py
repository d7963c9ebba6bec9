"""Find the bug: a 1x1 layer on a persistent grid, in which each program takes several tiles.

Hint: the first tiles are right. Which variable keeps its value from one tile to the next?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    K: tl.tensor, PIXELS: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, 64)[:, None]
    acc = tl.zeros((64, 16), tl.float32)
    tile, programs = tl.program_id(0), tl.num_programs(0)
    while tile * 16 < PIXELS:
        pixel = tile * 16 + tl.arange(0, 16)[None, :]
        for first in range(0, C, 16):
            c = first + tl.arange(0, 16)
            x = tl.load(x_ptr + c[:, None] * PIXELS + pixel, pixel < PIXELS, 0.0)
            w = tl.load(w_ptr + k * C + c[None, :], k < K, 0.0)
            acc = tl.dot(w, x, acc, input_precision="ieee")
        tl.store(y_ptr + k * PIXELS + pixel, acc, mask=(k < K) & (pixel < PIXELS))
        tile, acc = tile + programs, tl.zeros_like(acc)  # starter: tile += programs


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    """Run a layer with a multiple of 16 input channels, and up to 64 output channels."""
    programs = 8 * torch.cuda.get_device_properties().multi_processor_count if x.is_cuda else 4
    kernel[(programs,)](x, w, y, len(y), y[0].numel(), len(x))
