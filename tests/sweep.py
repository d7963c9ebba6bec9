"""Seeded random problems of every rank, pass, layout, dtype and kind of data, against float64.

The test suite runs a few. For more: python -m tests.sweep 10000
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import random
import sys

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.helpers import DEVICE, VIEWS, auto_takes
from triton_conv.bench.case import Case
from triton_conv.bench.data import KINDS
from triton_conv.bench.flags import Flags
from triton_conv.core.problem import derived, describe
from triton_conv.runtime.tensors import result_format
from triton_conv.testing.interpreter import TF32_BITS

# How often. These layers are too small for `auto` to take `fft`, so "guarded" makes it do that.
KERNELS = {
    "auto": 8, "implicit_gemm": 1, "tensor_core": 3, "tma": 3, "pointwise": 2, "depthwise": 3,
    "fft": 1, "guarded": 5,
}  # fmt: skip
SEEDS_A_LAYER = 40  # on a GPU, compiling a layer takes far longer than running it
LONGEST = {1: (150, 9), 2: (24, 5), 3: (7, 3)}  # by rank: of the input's axes, of the filter's


def draw_layer(draw, kernel):
    """Whether to take its gradients, and the layer with the largest input that it may get."""
    rank, transposed = draw.choice((1, 2, 2, 3)), draw.random() < 0.4
    most_channels = 3 if kernel in ("fft", "guarded") else draw.choice((4, 20, 40))
    groups, C, K = draw.choice((1, 1, 2, 3)), *(draw.randint(1, most_channels) for _ in "CK")
    if kernel == "depthwise":
        groups, C, K = draw.randint(1, 12), 1, draw.choice((1, 1, 2))
    if kernel == "tma":
        C = draw.choice((16, 32, 48))

    def axes(low, high):
        return tuple(draw.randint(low, high) for _ in range(rank))

    size, filter_size = (LONGEST[rank][0],) * rank, axes(1, LONGEST[rank][1])
    stride, dilation = axes(1, draw.choice((1, 2, 4))), axes(1, draw.choice((1, 1, 3)))
    padding, extra = axes(0, 3), None
    if kernel == "tma" and not transposed:
        stride = *stride[:-1], 1
    if transposed:
        extra = tuple(draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    elif max(stride) == 1 and draw.random() < 0.3:
        padding = "same"
    formats = [{}] * 3 + [{"precision": "tf32"}]
    if kernel not in ("implicit_gemm", "fft", "guarded"):
        half = torch.bfloat16 if DEVICE == "cuda" else torch.float16
        formats += [{"dtype": torch.float16}, {"dtype": half}]
    channels = (groups * C, K) if transposed else (groups * K, C)
    backward = draw.random() < 0.25
    return backward, describe(
        (3, groups * C, *size), (*channels, *filter_size),
        stride, padding, dilation, groups, output_padding=extra, **draw.choice(formats),
    )  # fmt: skip


def draw_input(draw, layer):
    N, C, *size = layer.input_shape
    shape = draw.randint(1, N), C, *(draw.randint(1, most) for most in size)
    return derived(layer, shape, layer.weight_shape, layer.geometry)


def first_valid(attempt):
    while True:
        with contextlib.suppress(ValueError):  # the filter or the padding is too large
            return attempt()


def problem(seed):
    """Seeds in a row share a layer, and so most of its compiled kernels, but not an input."""
    draw, own = random.Random(seed // SEEDS_A_LAYER), random.Random(-1 - seed)
    (kernel,) = draw.choices([*KERNELS], KERNELS.values())
    backward, layer = first_valid(lambda: draw_layer(draw, kernel))
    layer = first_valid(lambda: draw_input(own, layer))
    case = Case.random(layer, DEVICE, draw.random() < 0.5, seed, backward)
    # A named `fft` is not guarded, and sums of the other kinds overflow fp16.
    free = kernel != "fft" and layer.dtype != torch.float16
    KINDS[kind := own.choice([*KINDS] if free else ["gaussian", "relu"])](case)
    if layer.precision == "tf32" and kind != "gaussian":
        # Where terms cancel, TF32 cannot hold its own rounding of the operands to any limit.
        for tensor in (case.x, case.w, case.dy)[: 2 + backward]:
            tensor.view(torch.int32).bitwise_and_(TF32_BITS)
    views = [lambda tensor: tensor] * 6 + [VIEWS["channels_last"]] * 3 + [*VIEWS.values()]
    data = {
        name: draw.choice(views)(getattr(case, name)) for name in ("x", "w", "dy")[: 2 + backward]
    }
    case = dataclasses.replace(case, **data)
    if not backward and draw.random() < 0.2:
        case = case.with_epilogue(draw.choice((None, "leaky_relu")), draw.random() < 0.7)
    return case, kernel, kind


def fault(seed):
    """What is wrong with this seed's results, or None."""
    case, kernel, kind = problem(seed)
    if kernel == "fft" and _has_a_slice_of_zeros(case):  # where a named `fft` gives its rounding
        kernel = "guarded"
    with auto_takes("fft") if kernel == "guarded" else contextlib.nullcontext():
        call = case.on_triton("auto" if kernel == "guarded" else kernel)
        results = Flags(deterministic=True).run(call)  # which poisons new tensors
    found, y = case.reference().violation(results), results[0] if case.backward else results
    if kernel != "fft" and case.problem.number_format == "fp32" and not case.epilogue:
        found = found or _broken_promise(dataclasses.replace(case, dy=None), y, kind)
    if y.dtype != case.x.dtype:
        found = f"dtype {y.dtype}"
    if y.dim() > 3 and _torch_may_use_cudnn(case) and not case.epilogue:  # fallbacks differ
        theirs = dataclasses.replace(case, dy=None).in_torch()()
        if not y.is_contiguous(memory_format=result_format(theirs, theirs)):
            found = found or f"strides {y.stride()}, where torch has {theirs.stride()}"
    return found and f"seed {seed}, {kernel}, {kind}, {case.key}: {found}"


def _has_a_slice_of_zeros(case):
    exact = case.reference().exact
    return any(not it.flatten(2).any(2).all() for it in (exact if case.backward else [exact]))


def _broken_promise(case, y, kind):
    reference = case.reference()
    if found := reference.breach(y):
        return found
    if kind in ("mask", "counts", "offset") and case.bias is None and (y != reference.exact).any():
        return "a sum of small integers is not exact"
    return None


def _torch_may_use_cudnn(case):
    extra = case.options.get("output_padding", (0,) * case.problem.rank)
    return DEVICE == "cuda" and all(map(int.__lt__, extra, case.problem.stride))


def _fault_or_error(find, seed):
    try:
        return find(seed)
    except Exception as error:
        return f"seed {seed}: {error!r}"


def search(find, count, seeds_a_layer):
    """Try so many seeds on all cores. Returns the exit status."""
    faults, attempt = 0, functools.partial(_fault_or_error, find)
    cores = len(os.sched_getaffinity(0))
    # A fault on a GPU spoils its process for good, so there each layer gets a new one.
    layers_each = 1 if DEVICE == "cuda" else None
    with multiprocessing.get_context("spawn").Pool(cores, maxtasksperchild=layers_each) as pool:
        for done, found in enumerate(pool.imap_unordered(attempt, range(count), seeds_a_layer), 1):
            faults += bool(found)
            if found or done % 1000 == 0 or done == count:
                print(found or f"{done} problems on {DEVICE}: {faults} wrong", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(search(fault, int(sys.argv[1]), SEEDS_A_LAYER))
