"""A small network learns as it does on torch's own kernels, step for step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_conv as tc
from triton_conv.bench.flags import Flags

STEPS, BATCH, CLASSES = 300, 32, 10
# Of a step's loss from torch's, over the first loss.
LIMITS = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}


def network():
    """One layer of each kind. Its activation is smooth, so rounding is not magnified."""
    layers = [
        nn.Conv2d(3, 64, 5, 2, 2),
        nn.Conv2d(64, 64, 3, 1, 1, groups=64),
        nn.Conv2d(64, 128, 1),
        nn.Conv2d(128, 128, 3, 2, 1),
        nn.ConvTranspose2d(128, 64, 2, 2),
    ]
    blocks = [it for conv in layers for it in (conv, nn.GroupNorm(8, conv.out_channels), nn.SiLU())]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def losses(model, number_format):
    """Each class is a random texture under noise."""
    generator = torch.Generator("cuda").manual_seed(0)
    textures = torch.randn(CLASSES, 3, 4, 4, generator=generator, device="cuda").tile(1, 1, 8, 8)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), []
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(number_format)
    for _ in range(STEPS):
        labels = torch.randint(CLASSES, (BATCH,), generator=generator, device="cuda")
        images = textures[labels] + torch.randn(
            BATCH, 3, 32, 32, generator=generator, device="cuda"
        )
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.gpu
@pytest.mark.parametrize("number_format", LIMITS)
def test_the_loss_follows_torchs(number_format):
    torch.manual_seed(0)
    model, tf32 = network().cuda(), number_format == "tf32"
    if number_format == "bf16":
        model.to(memory_format=torch.channels_last)
    converted = tc.convert(copy.deepcopy(model), precision="tf32" if tf32 else "fp32")
    ours, torchs = (
        Flags(tf32=tf32).run(lambda it=it: losses(it, number_format)) for it in (converted, model)
    )
    gap = float((ours - torchs).abs().max() / torchs[0])
    print(f"{number_format}: from {torchs[0]:.3f} to {ours[-10:].mean():.3f}, gap {gap:.1e}")
    assert torchs[-10:].mean() < torchs[0] / 2 and gap < LIMITS[number_format]
