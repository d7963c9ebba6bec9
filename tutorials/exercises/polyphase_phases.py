"""Write the gather: turn one long padded row into 16 channels, one for each phase.

The filter is one row too, and only the row's two ends are padded. torch does the rest.

Hint: phase j of block b is sample 16 * b + j of the padded row. Where is that in the row itself?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, phases_ptr: tl.tensor, W: tl.tensor, BLOCKS: tl.tensor, PADDING: tl.constexpr
) -> None:
    j, b = tl.arange(0, 16)[:, None], tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    values = tl.zeros((16, 64), tl.float32)
    # yours: set values[j, b] to phase j of block b, with zeros in the padding and past it
    sample = 16 * b + j - PADDING
    values = tl.load(x_ptr + sample, mask=(sample >= 0) & (sample < W), other=0.0)
    # end
    tl.store(phases_ptr + j * BLOCKS + b, values, mask=b < BLOCKS)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    taps, Q = triton.cdiv(w.numel() - 1, 16) + 1, y.numel()
    padding = (Q + w.numel() - 1 - x.numel()) // 2  # along the row: the argument is for the height
    blocks = triton.cdiv(Q, 16) + taps - 1
    phases = x.new_empty(16, blocks)
    kernel[(triton.cdiv(blocks, 64),)](x, phases, x.numel(), blocks, padding)

    spare = 16 * taps - w.numel()
    moved = torch.stack([torch.nn.functional.pad(w.flatten(), (i, spare - i)) for i in range(16)])
    inner_w = moved.view(16, taps, 16).mT  # [output phase, input phase, taps]
    y[0, 0] = torch.conv1d(phases.double(), inner_w.double()).T.flatten()[:Q]
