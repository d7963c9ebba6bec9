"""Write overlap-save: cut one long row into tiles of 32, and put the good outputs together.

torch does the transforms. Output i of a tile is the window that starts at its input i.

Hint: a tile gives KEPT good outputs, so tile t starts at t * KEPT, in the input and the output.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def cut(x_ptr: tl.tensor, tiles_ptr: tl.tensor, W: tl.tensor, KEPT: tl.constexpr) -> None:
    tile, i = tl.program_id(0), tl.arange(0, 32)
    values = tl.zeros((32,), tl.float32)
    # yours: set values to this tile's 32 inputs, with zeros past the end of the row
    values = tl.load(x_ptr + tile * KEPT + i, mask=tile * KEPT + i < W, other=0.0)
    # end
    tl.store(tiles_ptr + tile * 32 + i, values)


@triton.jit
def join(tiles_ptr: tl.tensor, y_ptr: tl.tensor, Q: tl.tensor, KEPT: tl.constexpr) -> None:
    tile, i = tl.program_id(0), tl.arange(0, 32)
    values = tl.load(tiles_ptr + tile * 32 + i)
    # yours: store the values whose windows did not wrap around the tile
    tl.store(y_ptr + tile * KEPT + i, values, mask=(i < KEPT) & (tile * KEPT + i < Q))
    # end


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    kept = 32 - w.numel() + 1
    tiles = x.new_empty(triton.cdiv(y.numel(), kept), 32)
    cut[(len(tiles),)](x, tiles, x.numel(), kept)
    spectra = torch.fft.rfft(tiles) * torch.fft.rfft(w.flatten(), 32).conj()
    join[(len(tiles),)](torch.fft.irfft(spectra).contiguous(), y, y.numel(), kept)
