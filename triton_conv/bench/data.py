"""The kinds of data for `--data`. Each changes a case's normally distributed operands in place.

A direct convolution takes the same time on all of them. A transform under `auto` does not: its
guard recomputes masks, sparse values, counts, offsets and the tiles around hot pixels.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from triton_conv.bench.case import Case

Tensor = torch.Tensor
PHOTO = "grace_hopper.jpg"  # a public-domain portrait that comes with matplotlib


def _photo(case: Case) -> None:
    """Fill the channels with a photo's red, green and blue in turn, in [0, 1], with noise."""
    from matplotlib import cbook, image

    x, size = case.x, (1, *case.x.shape[2:])[-2:]
    picture = torch.tensor(image.imread(str(cbook.get_sample_data(PHOTO, asfileobj=False))))
    planes = F.interpolate(picture.permute(2, 0, 1)[None] / 255, size, mode="area")[0].to(x.device)
    planes = planes[torch.arange(x.shape[1], device=x.device) % 3]
    x.mul_(0.01).add_(planes.view(len(planes), *[1] * (x.dim() - 4), *size[-(x.dim() - 2) :]))


def _blank(x: Tensor) -> None:
    """Zero the second half of the last axis, as in a mask or a padded sequence."""
    x[..., (x.shape[-1] + 1) // 2 :] = 0


def _mask(case: Case) -> None:
    _blank(case.x.gt_(1))
    case.w.fill_(1)


def _sparse(case: Case) -> None:
    """Put a few positive values under a blur, so that the true result is never negative."""
    _blank(case.x.sub_(2).relu_())
    case.w.abs_()


def _counts(case: Case) -> None:
    case.x.mul_(3).abs_().round_()
    case.w.round_()


def _offset(case: Case) -> None:
    """Make heights near 30,000, and filters that subtract their first tap from their last."""
    case.x.mul_(20).add_(30_000).round_()
    taps = torch.zeros_like(case.w[0]).flatten()
    taps[0] -= 1
    taps[case.w[0, 0].numel() - 1] += 1
    case.w.copy_(taps.view(case.w.shape[1:]))


def _heavy(case: Case) -> None:
    case.x.copy_(case.x.sign() * (case.x.abs() * 2).clamp(max=9).exp())


def _hot(case: Case) -> None:
    """Make one value of each image as large as the output's dtype allows, up to 1e12."""
    middle = case.x[:, 0]
    for size in case.x.shape[2:]:
        middle = middle[:, size // 2]
    middle.fill_(min(1e12, torch.finfo(case.x.dtype).max / 16))


KINDS: dict[str, Callable[[Case], object]] = {
    "gaussian": lambda case: None,
    "relu": lambda case: case.x.relu_(),
    "photo": _photo,
    "mask": _mask,
    "sparse": _sparse,
    "counts": _counts,
    "offset": _offset,
    "heavy": _heavy,
    "hot": _hot,
}
