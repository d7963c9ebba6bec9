"""A substitute for the leaderboard's `utils.py`: the same names, for a submission to import."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from triton_conv.bench.leaderboard import reference_flags

DeterministicContext = reference_flags


def set_seed(seed: int = 42) -> None:
    for generator in (random.seed, np.random.seed, torch.manual_seed):
        generator(seed)


def get_device(use_cuda: bool = True) -> torch.device:
    return torch.device("cuda" if use_cuda and torch.cuda.is_available() else "cpu")


def clear_l2_cache() -> None:
    torch.zeros(2**28, dtype=torch.uint8, device=get_device())


def verbose_allclose(
    received: torch.Tensor, expected: torch.Tensor,
    rtol: float = 1e-5, atol: float = 1e-8, max_print: int = 5,
) -> list[str]:  # fmt: skip
    """Describe how the tensors differ. The list is empty if they agree."""
    if received.shape != expected.shape:
        return [f"the shape is {list(received.shape)} in place of {list(expected.shape)}"]
    close = torch.isclose(received.double(), expected.double(), rtol, atol, equal_nan=True)
    wrong = (~close).nonzero()
    first = [tuple(index) for index in wrong[:max_print].tolist()]
    examples = [f"{list(i)} is {received[i]:g} in place of {expected[i]:g}" for i in first]
    return [f"{len(wrong)} elements differ", *examples] if len(wrong) else []


def verbose_allequal(
    received: torch.Tensor, expected: torch.Tensor, max_print: int = 5
) -> list[str]:
    return verbose_allclose(received, expected, 0, 0, max_print)


def match_reference(
    data: Any, output: torch.Tensor, reference: Callable[[Any], torch.Tensor],
    rtol: float = 1e-5, atol: float = 1e-8,
) -> tuple[bool, str]:  # fmt: skip
    complaints = verbose_allclose(output, reference(data), rtol, atol)
    return not complaints, "; ".join(complaints)


def make_match_reference(
    reference: Callable[[Any], torch.Tensor], **tolerances: Any
) -> Callable[..., tuple[bool, str]]:
    return functools.partial(match_reference, reference=reference, **tolerances)
