"""The whole models of `--model`: any of timm's by its name, and a 3-D U-Net."""

from typing import Any

import torch
from torch import Tensor, nn

UNET, WIDTHS = "unet3d", (32, 64, 128, 256, 320, 320)


class UNet3d(nn.Module):
    """The layout of nnU-Net's 3-D network (Isensee et al., 2021), for patches of 128^3 voxels."""

    def __init__(self, inputs: int = 4, widths: tuple[int, ...] = WIDTHS) -> None:
        super().__init__()
        pairs = [*zip(widths, widths[1:], strict=False)]
        self.down = nn.ModuleList([_stage(inputs, widths[0])] + [_stage(*it, 2) for it in pairs])
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, own, 2, 2) for own, wide in pairs[::-1])
        self.merge = nn.ModuleList(_stage(2 * own, own) for own, _ in pairs[::-1])
        self.classify = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.classify(x)


def _stage(inputs: int, width: int, stride: int = 1) -> nn.Module:
    stage = nn.Sequential()
    for conv in (nn.Conv3d(inputs, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)):
        stage += nn.Sequential(conv, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU())
    return stage


def build(name: str, batch: int, device: str) -> tuple[nn.Module, Tensor]:
    """Return a model with random weights, and a batch of random inputs. A batch of 0 is usual."""
    torch.manual_seed(0)
    if name == UNET:
        model: Any = UNet3d()
        shape: tuple[int, ...] = batch or 2, 4, 128, 128, 128
    else:
        import timm

        model = timm.create_model(name)
        shape = batch or 64, *model.pretrained_cfg["input_size"]
    return as_if_trained(model.to(device), shape[1:]), torch.randn(shape, device=device)


@torch.no_grad()
def as_if_trained(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """Make every layer count in the result, so that an error in any of them shows.

    Untrained, many residual branches are scaled by zero, and BatchNorm has seen no data.
    """
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.rand_like(parameter))
    if norms := [it for it in model.modules() if isinstance(it, nn.BatchNorm2d)]:
        momentum = norms[0].momentum
        for it in norms:
            it.momentum = 1.0
        model.train()(torch.randn(16, *shape, device=parameter.device))
        for it in norms:
            it.momentum = momentum
    return model.eval()
