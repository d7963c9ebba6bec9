"""`triton_conv.compile`: Inductor, with every convolution and its epilogue on these kernels."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from triton_conv.autotune import gpus, registry
from triton_conv.pytorch import operators  # noqa: F401
from triton_conv.pytorch.compiler import fusion, inductor, layers
from triton_conv.runtime.cache import workspace_limit

SOURCES = tuple(map(str, sorted(Path(__file__).parent.glob("*.py"))))


@dataclasses.dataclass
class Passes(inductor.CustomGraphPass):
    """Inductor runs this on the graph of the forward pass, and on that of the backward pass."""

    precision: str
    names: list[str]  # of the model's modules. The generated code holds them, for `explain`
    earlier: list[Any]  # the user's own passes at this place

    def __call__(self, graph: Graph) -> None:
        for it in self.earlier:
            it(graph)
        layers.take_convolutions(graph, self.precision)
        layers.take_gradients(graph, self.precision)
        fusion.fuse_epilogues(graph)
        layers.write_into_cats(graph)

    def uuid(self) -> Any:
        """Return all that the passes depend on, for Inductor's cache. None turns that cache off."""
        earlier = [getattr(it, "uuid", lambda: None)() for it in self.earlier]
        own = self.precision, self.names, workspace_limit(), gpus.INTERPRETED
        return (inductor.get_hash_for_files(SOURCES), own, earlier) if all(earlier) else None


@dataclasses.dataclass(frozen=True)
class Backend:
    """Two with the same precision are equal, so torch.compile reuses what either has compiled."""

    precision: str = "torch"
    __name__ = "triton_conv"

    def __call__(
        self, module: GraphModule, inputs: Any,
        mode: str | None = None, options: dict[str, Any] | None = None,
    ) -> Any:  # fmt: skip
        settings = inductor.settings_of(mode, options)
        for name in ("cpp_wrapper", "fx_wrapper"):
            if settings.get(name, getattr(inductor.config, name)):
                raise ValueError(f"triton_conv's back end needs Python code; turn {name} off")
        hook = "post_grad_custom_pre_pass"
        earlier = settings.get(hook, getattr(inductor.config, hook)) or []
        earlier = [*earlier] if isinstance(earlier, list | tuple) else [earlier]
        names = [*dict.fromkeys(map(layers.name_of, module.graph.nodes))]
        passes = Passes(self.precision, names, earlier)
        return inductor.compile_graph(module, inputs, settings | {hook: passes})

    def reset(self) -> None:
        """torch.compiler.reset calls this."""
        inductor.reset()


DEFAULT = Backend()  # the entry point of backend="triton_conv"


def compile(model: Any = None, *, precision: str = "torch", **options: Any) -> Any:
    """Return `torch.compile(model, **options)`, with the convolutions on this package's kernels.

    A bias, an eval-mode BatchNorm, a scale, a residual and an activation that follow a convolution
    are fused into it. `precision` is for fp32 tensors, and by default follows torch's TF32 flag.
    """
    registry.check_settings("auto", precision)
    if "backend" in options:
        raise TypeError("triton_conv.compile is a back end itself, so it takes no backend")
    return torch.compile(model, backend=Backend(precision), **options)
