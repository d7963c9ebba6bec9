"""Lesson 14's picture, restored by the lesson's own function.

The docs are built without a GPU, so its convolutions are those of torch.fft on the CPU.
"""

from collections.abc import Callable

from matplotlib import colormaps
from matplotlib.figure import Figure

from tutorials import deblur

GREYS = colormaps["gray"].resampled(32)  # few levels keep the file small


def deblurring() -> Figure:
    pictures = deblur.pictures(deblur.fft_conv2d, "cpu")
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    panels = dict(zip(pictures, figure.subplots(1, 3), strict=True))
    for name, picture in pictures.items():
        error = deblur.rms_error(picture, pictures["sharp"])
        panels[name].set_title(f"{name}: error {error:.1%}" if error else name, fontsize=10)
        panels[name].imshow(picture, cmap=GREYS, vmin=0, vmax=1, interpolation_stage="data")
        panels[name].axis("off")

    height, width = pictures["blurred"].shape
    corner = panels["blurred"].inset_axes((0, 0, deblur.SIZE / width, deblur.SIZE / height))
    corner.imshow(deblur.camera_shake()[0, 0], cmap=GREYS)
    corner.set(xticks=[], yticks=[])
    corner.spines[:].set_color("white")
    return figure


DIAGRAMS: dict[str, Callable[[], Figure]] = {"deblurring": deblurring}
