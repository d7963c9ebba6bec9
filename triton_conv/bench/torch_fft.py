"""Convolution through `torch.fft`, the weight's transform included in every call."""

import torch
import torch.nn.functional as F
import triton

from triton_conv.bench.case import Call, Case
from triton_conv.problem import Pair

BLOCK = 64


def whole_image(case: Case) -> Call:
    return lambda: _overlap_save(case, case.problem.padded_size)


def in_blocks(case: Case) -> Call:
    rows, columns = (max(BLOCK, triton.next_power_of_2(2 * n)) for n in case.problem.reach)
    return lambda: _overlap_save(case, (rows, columns))


def _overlap_save(case: Case, block: Pair) -> torch.Tensor:
    """Correlate each block circularly, and keep the outputs that did not wrap around."""
    p, x, w = case.problem, case.x, case.w
    if p.dilation != (1, 1):
        w = w.new_zeros(*w.shape[:2], *p.reach)
        w[..., :: p.dilation[0], :: p.dilation[1]] = case.w

    kept = [block[axis] - p.reach[axis] + 1 for axis in (0, 1)]
    dense = [p.padded_size[axis] - p.reach[axis] + 1 for axis in (0, 1)]  # outputs at stride 1
    left, right, top, bottom = p.pad_widths
    widths = (left, right + -dense[1] % kept[1], top, bottom + -dense[0] % kept[0])
    if any(widths):
        x = F.pad(x, widths)
    blocks = x.unfold(2, block[0], kept[0]).unfold(3, block[1], kept[1])  # [N, C, i, j, rows, cols]

    x_spectrum = torch.fft.rfft2(blocks).unflatten(1, (p.groups, -1))
    w_spectrum = torch.fft.rfft2(w, s=block).unflatten(0, (p.groups, -1))
    y_spectrum = torch.einsum("ngcijuv,gkcuv->ngkijuv", x_spectrum, w_spectrum.conj())
    y = torch.fft.irfft2(y_spectrum.flatten(1, 2), s=block)[..., : kept[0], : kept[1]]

    y = y.transpose(3, 4).flatten(4, 5).flatten(2, 3)  # [N, K, i * rows, j * columns]
    return case.add_bias(y[..., : dense[0] : p.stride[0], : dense[1] : p.stride[1]].contiguous())
