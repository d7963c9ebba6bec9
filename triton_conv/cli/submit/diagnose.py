"""Why an answer was rejected: which side is nearer to float64, and what the pattern suggests."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from triton_conv.bench import leaderboard
from triton_conv.bench.case import Case
from triton_conv.testing.imitation import unwritten

# Relative L2 errors. fp32 stays under the first; TF32 and fp16 give 3e-4, and bf16 3e-3.
FP32_ERROR, TF32_ERROR, BF16_ERROR = 3e-5, 1e-3, 1e-2
AXES = ("image", "channel", "row", "column")
BLOCKS = ". Check the grid, and how a program finds its block"


def bad_return(y: Any, like: torch.Tensor) -> str | None:
    """Return a complaint unless `y` is a tensor of the output's shape, on its device."""
    if not isinstance(y, torch.Tensor):
        return f"custom_kernel must return the output tensor, but returned {type(y).__name__}"
    if (y.shape, y.device) != (like.shape, like.device):
        got, wanted = (f"{list(t.shape)} on {t.device}" for t in (y, like))
        return f"the output is {got}, but must be {wanted}"
    return None


def diagnose(y: Any, reference: torch.Tensor, case: Case, earlier: Sequence[Case]) -> str | None:
    """Return why the leaderboard rejects `y`, or None. The file has also seen `earlier` data."""
    if fault := bad_return(y, reference):
        return fault
    untouched = unwritten(y.detach())
    y = y.detach().to(torch.promote_types(y.dtype, reference.dtype))
    wrong = leaderboard.rejected(y, reference.to(y.dtype))
    if not wrong.any():
        return None

    first, exact = tuple(wrong.nonzero()[0].tolist()), case.reference()
    error, reference_error = exact.error(y), exact.error(reference)
    nearer = "the submission" if error < reference_error else "the reference"
    if error < FP32_ERROR < reference_error:
        cause = "that the reference ran in TF32, as it does if the file sets fp32_precision to tf32"
    else:
        cause = _unfinished(y, wrong, untouched) or _suggestion(y, wrong, error, case, earlier)
    return (
        f"{int(wrong.sum()):,} of {wrong.numel():,} elements are rejected; the first, at "
        f"{list(first)}, is {y[first]:.6g} in place of {reference[first]:.6g}\n"
        f"error against float64: submission {error:.1e}, reference {reference_error:.1e}; "
        f"{nearer} is nearer\n"
        f"this suggests {cause}"
    )


def _unfinished(y: torch.Tensor, wrong: torch.Tensor, untouched: torch.Tensor) -> str | None:
    """Explain an output that is unwritten, non-finite or all zeros."""
    if untouched.all():
        return "that nothing was written: an empty grid, or a CUDA graph that is never replayed"
    if (wrong & y.isnan() & ~untouched).any():
        return (
            "that NaN was stored: the kernel computes 0 / 0 or inf - inf, or uses memory that was "
            "never written, as by adding to an output that it has not zeroed"
        )
    if (wrong & y.isinf()).any():
        return "that inf was stored: the kernel divides by 0, or a value leaves fp16's range"
    if not y.any():
        return "that only zeros were stored, or that nothing was added to a tensor of zeros"
    return None


def _suggestion(
    y: torch.Tensor, wrong: torch.Tensor, error: float, case: Case, earlier: Sequence[Case]
) -> str:
    exact = case.reference().exact
    times = float((y * exact).sum() / exact.square().sum())
    if times > 1.5 and _explains(y / times, error, case):
        return (
            f"that the kernel adds to its output: the answer is {times:.3g} times too large. An "
            "autotuner runs it many times, so name the output in its reset_to_zero"
        )
    for old in earlier:
        for what, x, w in (
            ("output", old.x, old.w),
            ("weight", case.x, old.w),
            ("input", old.x, case.w),
        ):
            if _explains(y, error, dataclasses.replace(case, x=x, w=w)):
                return f"a stale cache: the answer belongs to an earlier call's {what}"
    if _explains(y, error, dataclasses.replace(case, w=case.w.flip(2, 3))):
        return "a flipped filter: the task, like torch, is a cross-correlation"

    if error < FP32_ERROR:
        return (
            "summation order: near zero, the tolerance admits only the reference's own rounding, "
            "that of one fp32 sum in (c, r, s) order"
        )
    if edge := _edge(wrong):
        return f"an unwritten edge, or a mask that is off: only {edge} wrong{BLOCKS}"
    if y[wrong].isnan().all():
        return "elements that were never written: the output starts as NaN"
    if error < TF32_ERROR and wrong.float().mean() > 1e-4:
        return "TF32 or fp16 operands: cuDNN uses TF32 unless told not to, and so does tl.dot"
    if error < BF16_ERROR and wrong.float().mean() > 1e-2:
        return "bf16 operands, which keep only 8 significant bits"
    return "wrong indexing or missing terms: the difference is too large for rounding"


def _explains(y: torch.Tensor, error: float, other: Case) -> bool:
    """Return whether `y` is much nearer to the result of `other` than to the right one."""
    return other.reference().error(y) < min(BF16_ERROR, error / 10)


def _edge(wrong: torch.Tensor) -> str | None:
    """Name the rows, columns, channels or images at one end that hold all the wrong elements."""
    ends, covered = [], torch.zeros_like(wrong)
    for axis, name in enumerate(AXES):
        slices = wrong.movedim(axis, 0).flatten(1)
        whole = (slices.float().mean(1) > 0.9).nonzero().flatten().tolist()
        if whole and len(whole) < len(slices) and (whole[0] == 0 or whole[-1] == len(slices) - 1):
            covered.movedim(axis, 0)[whole] = True
            if len(whole) > 2 and whole[-1] - whole[0] == len(whole) - 1:
                ends.append(f"{name}s {whole[0]} to {whole[-1]}")
            else:
                ends.append(f"{name}{'s' * (len(whole) > 1)} {', '.join(map(str, whole[:8]))}")
    if not ends or (wrong & ~covered).any():
        return None
    return f"{' and '.join(ends)} {'are' if len(ends) > 1 or 's ' in ends[0] else 'is'}"
