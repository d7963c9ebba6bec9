"""A seeded search for data on which `auto` breaks its promise for some element.

Each layer makes `auto` take one of its rungs, with a config drawn at random. The test suite runs a
few small cases. For more, and on a GPU larger ones: python -m tests.hostile 5000
"""

import contextlib
import dataclasses
import math
import random
import sys
from unittest import mock

import torch

from tests import sweep
from tests.helpers import DEVICE, auto_takes
from triton_conv.autotune.registry import AUTO
from triton_conv.autotune.select import Choice, config_for
from triton_conv.bench.case import Case
from triton_conv.bench.flags import Flags
from triton_conv.core.problem import adjoint, describe
from triton_conv.lowering.passes import core_of
from triton_conv.runtime import plan

RUNGS = [rung.name for rung in AUTO]
SEEDS_A_LAYER = 80 if DEVICE == "cuda" else 1  # a GPU takes far longer to compile than to run
# By rank, the longest axis of an input.
SIDES = {1: 9000, 2: 90, 3: 18} if DEVICE == "cuda" else {1: 150, 2: 16, 3: 6}
QUICK_SEEDS = range(0, 32 * SEEDS_A_LAYER, max(SEEDS_A_LAYER // 4, 1))
MOST_CHANNELS = 80 if DEVICE == "cuda" else 20


def draw_layer(draw, rung):
    """One that the rung is likely to take."""
    rank = 2 if rung == "winograd" else draw.choice((1, 2, 2, 2, 3))
    groups = draw.choice((1, 1, 1, 2))
    C, K = (draw.choice((1, 3, 16, draw.randint(1, MOST_CHANNELS))) for _ in "CK")
    filter_size = [draw.randint(1, {1: 12, 2: 5, 3: 3}[rank]) for _ in range(rank)]
    stride, dilation = draw.choice((1, 1, 1, 2)), draw.choice((1, 1, 1, 2))
    if rung == "winograd":
        groups, filter_size, stride, dilation = 1, [3, 3], 1, 1
    elif rung == "depthwise":
        groups, C, K, dilation = draw.randint(1, 4), 1, draw.choice((1, 1, 2)), 1
        filter_size = [draw.randint(1, min(SIDES[rank] // 2, 31)) for _ in range(rank)]
    elif rung == "polyphase":
        C, K, least = draw.randint(1, 2), draw.randint(1, 2), math.ceil(64 ** (1 / rank))
        filter_size = [draw.randint(least, max(SIDES[rank] // 3, least)) for _ in range(rank)]
    elif rung == "fft":
        C, K = min(C, MOST_CHANNELS // 5), min(K, MOST_CHANNELS // 5)
        filter_size[-1] = draw.randint(2, min(SIDES[rank] // 2, 32))
    elif rung == "tma":
        C, K, stride = draw.choice((16, 64)), draw.choice((K, 64)), 1

    formats = [{}] * 4 + [{"precision": "tf32"}] * 2
    if rung not in ("implicit_gemm", "fft", "winograd"):
        formats += [{"dtype": torch.bfloat16 if DEVICE == "cuda" else torch.float16}]
        formats += [{"dtype": torch.float16}]
    size = [draw.randint(SIDES[rank] // 2, SIDES[rank]) for _ in range(rank)]
    transposed = draw.random() < 0.2
    return describe(
        (draw.randint(1, 2), groups * C, *size),
        (*((groups * C, K) if transposed else (groups * K, C)), *filter_size),
        stride, [draw.randint(0, it // 2) for it in filter_size], dilation, groups,
        output_padding=0 if transposed else None,
        layout=draw.choice(("nchw", "nchw", "channels_last")), **draw.choice(formats),
    )  # fmt: skip


# Each of these takes a float64 tensor, and returns it changed. `decades` suits the number format.


def along(tensor, axis):
    """The index along one axis, shaped to broadcast."""
    shape = [size if it == axis else 1 for it, size in enumerate(tensor.shape)]
    return torch.arange(tensor.shape[axis], device=DEVICE).double().view(shape)


def huge_range(tensor, draw, decades):
    """Along one axis, or from element to element."""
    axis = draw.randrange(tensor.dim() + 1)
    like = along(tensor, axis) if axis < tensor.dim() else tensor
    return tensor * 10 ** ((2 * torch.rand_like(like) - 1) * draw.uniform(0, decades))


def sparse(tensor, draw, decades):
    return tensor * (torch.rand_like(tensor) < draw.choice((0.5, 0.1, 0.01, 0.001)))


def a_stretch(tensor, draw):
    index = along(tensor, axis := draw.randrange(tensor.dim()))
    first = draw.randrange(tensor.shape[axis])
    return (index >= first) & (index <= first + draw.randrange(tensor.shape[axis]))


def quiet_stretch(tensor, draw, decades):
    factor = draw.choice((0, 10 ** -draw.uniform(0, 3), 10 ** -draw.uniform(0, decades)))
    return torch.where(a_stretch(tensor, draw), tensor * factor, tensor)


def decay(tensor, draw, decades):
    """Exponential or Gaussian, from a point outwards."""
    axes, power = range(2, tensor.dim()), draw.choice((1, 2))
    distance = sum(
        (along(tensor, it) / tensor.shape[it] - draw.choice((0, 0.5, 1))).abs() ** power
        for it in axes
    )
    return tensor * 10 ** (-distance * draw.uniform(0, 2 * decades))


def one_sign(tensor, draw, decades):
    return draw.choice((tensor.abs(), tensor * 0 + 0.37, tensor.sign() * 0.73, tensor + 1000))


def hot_value(tensor, draw, decades):
    tensor[tuple(map(draw.randrange, tensor.shape))] = 10 ** draw.uniform(0, 2 * decades)
    return tensor


def tone(tensor, draw, decades):
    """In bursts, far above the rest."""
    wave = torch.cos(along(tensor, tensor.dim() - 1) * math.tau * draw.choice((0, 0.31, 0.5)))
    return tensor * 10 ** -draw.uniform(0, min(decades, 6)) + wave * a_stretch(tensor, draw)


def low_pass(tensor, draw, decades):
    """A filter that removes those tones."""
    length = tensor.shape[-1]
    window = torch.kaiser_window(length, False, 12.0, dtype=torch.float64, device=DEVICE)
    return tensor[..., :1] * window * torch.sinc(0.1 * (along(window, 0) - (length - 1) / 2))


def counts(tensor, draw, decades):
    """Small integers, everywhere or in a part."""
    rounded = (tensor.clamp(-9, 9) * 3).round()
    return rounded if draw.random() < 0.6 else torch.where(a_stretch(tensor, draw), rounded, tensor)


def rescaled(tensor, draw, decades):
    """As far as the subnormal numbers."""
    return tensor * 10 ** draw.uniform(-2.3 * decades, 1.7 * decades)


OF_ANY = huge_range, huge_range, sparse, quiet_stretch, decay, one_sign, hot_value, counts, rescaled


def has_padded_transpose(case):
    """With one phase, a transposed pass runs as a padded layer, whose zeros count as terms."""
    passes = [case.problem, adjoint(case.problem)][: 1 + case.backward]
    return any(it.transposed and not core_of(it).phases for it in passes)


def make_hostile(case, draw):
    """Change the operands in place. Returns what was done, in words."""
    dtype, done, data = case.problem.dtype, [], {}
    decades = 2 if dtype == torch.float16 else 18
    for name in ("x", "w", "dy")[: 2 + case.backward]:
        data[name] = getattr(case, name).double()
        for change in draw.choices(
            (*OF_ANY, low_pass if name == "w" else tone), k=draw.randint(0, 3)
        ):
            data[name] = change(data[name], draw, decades)
            done.append(f"{change.__name__}({name})")
    if draw.random() < 0.1:
        data = {name: counts(torch.randn_like(it), draw, decades) for name, it in data.items()}
        done = ["counts"]
    if draw.random() < 0.15 and not case.problem.transposed:  # channels in different units
        units = 10 ** ((2 * torch.rand_like(along(data["x"], 1)) - 1) * decades / 2)
        of_groups = units.view(case.problem.groups, 1, -1, *units.shape[2:])
        data["x"] = data["x"] * units
        data["w"] = (data["w"].unflatten(0, (len(of_groups), -1)) / of_groups).flatten(0, 1)
        done.append("units")

    # Where a sum overflows, its result depends on its order. So none may.
    largest = torch.finfo(dtype).max
    for it in data.values():
        it *= min(1, largest / 2 / max(it.abs().max(), 1e-300))
    for a, b in (("x", "w"), ("w", "dy"), ("x", "dy"))[: 1 + 2 * case.backward]:
        most = data[a].abs().max() * data[b].abs().sum()
        data[b] *= min(1, largest / 4 / max(most, 1e-300))
    if case.backward:
        data["dy"] *= min(1, largest / 4 / max(data["dy"].abs().sum(), 1e-300))

    if draw.random() < 0.2:
        names = [it for it in data if it != "w" or not has_padded_transpose(case)]
        name, value = draw.choice(names), draw.choice((math.nan, math.inf, -math.inf))
        is_hit = a_stretch(data[name], draw) & (
            torch.rand_like(data[name]) < draw.choice((1, 0.01))
        )
        data[name] = data[name].masked_fill(is_hit, value)
        done.append(f"{value}({name})")
    for name, it in data.items():
        getattr(case, name).copy_(it)
    return done


@contextlib.contextmanager
def any_config(seed):
    def drawn(rung, problem, gpu):
        space, usual = rung.space, config_for(rung, problem, gpu)
        if not gpu and rung.name.startswith("fft"):  # the interpreter is slow on small blocks
            return usual
        room = gpu.architecture.shared_kib * 1024 if gpu else math.inf
        fitting = [it for it in space.fitting(problem) if space.shared(it, problem) <= room]
        return Choice(random.Random(seed).choice(fitting), "cost model") if fitting else usual

    with mock.patch.object(plan, "config_for", drawn):
        yield


def is_other(tensor):
    """Than a small integer."""
    return (tensor != tensor.round()) | (tensor.abs() > 27)


def inexact_integers(case, y):
    """Where a window and its filter hold only small integers, so must the output."""
    if case.problem.dtype != torch.float32 or case.bias is not None or is_other(case.w).any():
        return None
    others = dataclasses.replace(case, x=is_other(case.x).float(), w=torch.ones_like(case.w))
    exact = case.reference().exact
    count = int(((others.reference().exact == 0) & (y != exact)).sum())
    return f"{count} sums of small integers are not exact" if count else None


def fault(seed):
    """What is wrong with this seed's results, or None."""
    layer_seed = seed // SEEDS_A_LAYER
    draw, rung = random.Random(layer_seed), RUNGS[layer_seed % len(RUNGS)]
    layer = sweep.first_valid(lambda: draw_layer(draw, rung))
    case = Case.random(layer, DEVICE, draw.random() < 0.2, seed, backward=draw.random() < 0.35)
    torch.manual_seed(seed)
    done = make_hostile(case, random.Random(-1 - seed))
    with auto_takes(rung), any_config(layer_seed):
        results = Flags(deterministic=True).run(case.on_triton())  # which poisons new tensors
    y, forward = results[0] if case.backward else results, dataclasses.replace(case, dy=None)
    found = case.reference().breach(results) or inexact_integers(forward, y)
    return found and f"seed {seed}, {rung}, {case.key}, {' '.join(done)}: {found}"


if __name__ == "__main__":
    sys.exit(sweep.search(fault, int(sys.argv[1]), SEEDS_A_LAYER))
