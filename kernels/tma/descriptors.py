"""Tensor descriptors, which tell TMA where a tensor lies and what box of it to move."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.geometry import Sizes
from triton_conv.kernels.common.args import Blocks, ConvShape, pixel_pitch


def aligned(parts: torch.Tensor) -> torch.Tensor:
    """Copy the tensor unless it starts at a multiple of 16 bytes, which TMA needs."""
    if parts.data_ptr() % 16 == 0:
        return parts
    return parts.new_empty_strided(parts.shape, parts.stride()).copy_(parts)


def descriptor_of(
    tensor: Tensor, size: Sizes, block: Sequence[int], stride: int = 1, pitch: int = 0
) -> TensorDescriptor:
    """Describe an NHWC tensor of this (N, *size). `load_box` explains a `stride` along W.

    A slice of a wider tensor's channels has a `pitch`, which is the distance between its pixels.
    """
    channels = tensor.numel() // math.prod(size)
    whole = [*size[:-1], size[-1] // stride, (pitch or channels) * stride]
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    shape = [*whole[:-1], (pitch or channels) * (stride - 1) + channels]
    return TensorDescriptor(aligned(tensor), shape, strides, [*block])


def with_row_stride(descriptor: TensorDescriptor, stride: int) -> TensorDescriptor:
    """Cut an image's axis of rows in two, so that a box can take one row in every `stride`."""
    (N, H, *shape), (image, row, *strides) = descriptor.shape, descriptor.strides
    images, rows, *block = descriptor.block_shape
    return TensorDescriptor(
        descriptor.base,
        [N, H // stride, stride, *shape],
        [image, row * stride, row, *strides],
        [images, rows, 1, *block],
    )


def weight_descriptor(
    w: Tensor, shape: ConvShape, blocks: Blocks, flipped: bool
) -> TensorDescriptor:
    """Describe the weight.

    With the taps' axis first, the MMA can read a block where TMA puts it.
    """
    if flipped:  # it lies as [C, *filter, K]
        sizes, strides = [shape.taps, w.shape[1], shape.K], [shape.K, shape.taps * shape.K, 1]
        return TensorDescriptor(aligned(w), sizes, strides, [1, blocks.terms, blocks.k])
    sizes = [shape.taps, w.numel() // shape.reduction, shape.C]
    strides = [shape.C, shape.reduction, 1]
    return TensorDescriptor(aligned(w), sizes, strides, [1, blocks.k, blocks.terms])


def has_boxes(tensor: Tensor, dense: bool = False) -> bool:
    """Return whether TMA can move a tensor where it lies. Unless `dense`, it may be a slice."""
    pitch = pixel_pitch(tensor)
    return (pitch == tensor.shape[1] if dense else pitch > 0) and tensor.data_ptr() % 16 == 0


def descriptor_of_phases(y: Tensor, counts: Sizes, block: Sequence[int]) -> TensorDescriptor:
    """Describe an NHWC image as [N, P, Q, phases of a column, phases of a row * K].

    The last two axes are then the GEMM's columns, in its own order.
    """
    (N, K, height, width), (*box, block_k) = y.shape, block
    row, run = width * K, counts[1] * K
    shape = [N, height // counts[0], width // counts[1], counts[0], run]
    strides = [height * row, counts[0] * row, run, row, 1]
    return TensorDescriptor(y, shape, strides, [*box, max(block_k // run, 1), min(block_k, run)])
