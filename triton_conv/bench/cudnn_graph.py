"""cuDNN through its graph API, with torch out of the way. Needs nvidia-cudnn-frontend."""

import contextlib
import functools
from typing import Any

import torch

from triton_conv.bench.case import Call, Case, Unavailable
from triton_conv.bench.timing import time_once


def build(case: Case) -> Call:
    """Build every fp32 plan that cuDNN proposes, time each, and keep the fastest."""
    try:
        import cudnn
    except ImportError as error:
        raise Unavailable(f"needs the package nvidia-cudnn-frontend ({error})") from None

    p, handle, fp32 = case.problem, _handle(cudnn), cudnn.data_type.FLOAT
    template = case.poisoned_output()
    y_shape, y_strides = template.shape, template.stride()
    graph = cudnn.pygraph(
        handle=handle, io_data_type=fp32, intermediate_data_type=fp32, compute_data_type=fp32
    )
    x_node, w_node = graph.tensor_like(case.x), graph.tensor_like(case.w)
    y_node = graph.conv_fprop(
        image=x_node,
        weight=w_node,
        pre_padding=list(p.padding),
        post_padding=list(p.padding_end),
        stride=list(p.stride),
        dilation=list(p.dilation),
    )
    y_node.set_output(True).set_dim(list(y_shape)).set_stride(list(y_strides))
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        # Float types alone do not mean fp32: the plans that cuDNN ranks first multiply in TF32.
        notes = cudnn.numerical_note
        graph.deselect_numeric_notes([notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS])
        graph.check_support()
        graph.build_plans(cudnn.build_plan_policy.ALL)
    except cudnn.cudnnGraphNotSupportedError:
        raise Unavailable("cuDNN has no fp32 plan for this problem") from None

    def run(plan: int) -> torch.Tensor:
        y = case.x.new_empty_strided(y_shape, y_strides)
        size = graph.get_workspace_size_plan_at_index(plan)
        workspace = case.x.new_empty(size, dtype=torch.uint8)
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        tensors = {x_node: case.x, w_node: case.w, y_node: y}
        graph.execute_plan_at_index(tensors, workspace, plan, handle=handle)
        return case.add_bias(y)

    times = {}
    for plan in range(graph.get_execution_plan_count()):
        # Deselected plans keep their index and raise; others may not find their workspace.
        with contextlib.suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
            call = functools.partial(run, plan)
            times[plan] = min(time_once(call), time_once(call))
    if not times:
        raise Unavailable("none of cuDNN's fp32 plans ran")
    return functools.partial(run, min(times, key=times.__getitem__))


@functools.cache
def _handle(cudnn: Any) -> Any:
    return cudnn.create_handle()
