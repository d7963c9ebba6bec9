"""Every private or undocumented name of torch and Triton that the package uses.

If a new release of either breaks something, look here first.
"""

import contextlib
import copy
import functools
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter as interpreter_module
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)
from triton.runtime.jit import JITCallable

__all__ = [
    "Autotuner", "GridExecutor", "InterpreterBuilder", "OutOfResources", "TensorHandle",
    "interpreter_module", "suggest_memory_format", "tree_leaves",
]  # fmt: skip

Tensor = torch.Tensor
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
KERNEL_TYPES = (triton.JITFunction, InterpretedFunction)  # what `triton.jit` makes
COMPILED_MODULE = "_orig_mod"  # the attribute under which torch.compile's wrapper holds a module
KNOBS = triton.knobs.runtime
ARGUMENTS_TO_HOST = "_init_args_hst"  # the method of `GridExecutor` that sees a launch's tensors
# Functions of `interpreter_module`.
PATCH_LANGUAGE, PATCH_TENSOR, NUMPY_TYPE = "_patch_lang", "_patch_lang_tensor", "_get_np_dtype"

# torch's state. The public forms of these take microseconds, which a small layer does not have.

any_autocast = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # of a device
environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_jit_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_functorch_is_active = torch._C._are_functorch_transforms_active
_has_storage = torch._C._has_storage  # false for the wrappers that batch or track a tensor
is_lazy_zeros = torch.Tensor._is_zerotensor
is_profiling = torch._C._autograd._profiler_enabled
spin = torch.cuda._sleep  # launches a kernel that waits for so many cycles


def tf32_flags() -> tuple[str, bool]:
    """Return all that `precision="torch"` depends on: cuDNN's precision, and whether it is on."""
    return torch._C._get_fp32_precision_getter("cuda", "conv"), torch._C._get_cudnn_enabled()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_inductor() -> bool:
    """Return whether torch.compile's default back end has been imported."""
    return "torch._inductor.compile_fx" in sys.modules


@contextlib.contextmanager
def without_cuda_graphs() -> Iterator[None]:
    """Make mode="reduce-overhead" run its Python code, and neither record nor replay a graph."""

    def run(manager: Any, inputs: Any, function: Any) -> Any:
        return manager.ids_to_funcs[function].model(inputs)

    target = "torch._inductor.cudagraph_trees.CUDAGraphTreeManager._run"
    with mock.patch(target, run) if has_inductor() else contextlib.nullcontext():
        yield


def is_exporting() -> bool:
    """Return whether this is torch.export. In 2.11, torch's own test says yes to compile too."""
    return torch.compiler._is_exporting_flag


def is_traced(x: Any, w: Any, bias: Any) -> bool:
    """Return whether something must see an operator.

    If not, a call can save the dispatcher's time.
    """
    return (
        torch.compiler.is_compiling()
        or type(x) not in PLAIN_TYPES
        or type(w) not in PLAIN_TYPES
        or not (bias is None or type(bias) in PLAIN_TYPES)
        or x.is_meta
        or forward_ad._current_level >= 0
        or _jit_is_tracing()
        or _functorch_is_active()
        or _dispatch_modes() > 0
        or not (_has_storage(x) and _has_storage(w) and (bias is None or _has_storage(bias)))
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """Return whether this is either run of a function under `torch.utils.checkpoint`."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[1], "__module__", "") == checkpoint.__name__


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """Return a quick `torch.empty_strided` for the device, which must be current when it runs."""

    def public(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return public
    quick = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]  # torch.compile's code calls it
    poisons = torch._C._get_deterministic_algorithms  # then the public one fills memory with NaN
    return lambda shape, strides, dtype: (public if poisons() else quick)(shape, strides, dtype)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its checks for functorch, which the caller has made."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def open_flop_counters() -> list[Any]:
    """Return the `FlopCounterMode`s in use. Each has its own copy of the formulas."""
    return [it.counter for it in dispatch_modes() if hasattr(it, "counter")]


# Tensor subclasses, modes and the transforms of `torch.func`: torch's ways to redefine a function.

dispatch_modes = _get_current_dispatch_mode_stack  # the last one sees an operator first
next_node_number = torch._C._autograd._get_sequence_nr  # autograd numbers each thread's nodes
_function_modes = torch._C._len_torch_function_stack


def set_dispatch_modes(modes: Sequence[Any]) -> None:
    """Replace this thread's modes. No mode is told that it is entered or left."""
    while _dispatch_modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def is_recorded() -> bool:
    """Return whether a tracer is making a graph, or the tensors are fake."""
    return (
        torch.compiler.is_compiling()
        or _jit_is_tracing()
        or any(mode.is_infra_mode() for mode in dispatch_modes())
    )


def may_be_redefined(*operands: Any) -> bool:
    """Return whether a subclass, a mode or a transform may redefine torch's convolution."""
    for it in operands:
        if type(it) not in PLAIN_TYPES and isinstance(it, Tensor) and _has_rules(type(it)):
            return True
    if _functorch_is_active() or forward_ad._current_level >= 0:
        return True
    # torch's own function modes, such as `torch.device`, have no such rule. Nor have its tracers.
    if _function_modes() and _any_from_outside(_get_current_function_mode_stack(), True):
        return True
    if torch.compiler.is_dynamo_compiling() or not _dispatch_modes():
        return False
    return _any_from_outside(dispatch_modes(), is_recorded())


def _has_rules(subclass: type) -> bool:
    if subclass.__module__.startswith("torch._subclasses."):  # the tracers' fake tensors
        return False
    return any(
        "__torch_function__" in vars(base) or "__torch_dispatch__" in vars(base)
        for base in subclass.__mro__
        if base not in PLAIN_TYPES and base is not torch._C.TensorBase
    )


def _any_from_outside(modes: Sequence[Any], torch_is_inside: bool) -> bool:
    inside = ("triton_conv.", "torch.") if torch_is_inside else "triton_conv."
    return any(not type(mode).__module__.startswith(inside) for mode in modes)


def nodes_since(number: int, results: Sequence[Any]) -> set[Any]:
    """Return autograd's nodes that lead to `results`, from that `next_node_number` on."""
    waiting, found, end = [], set(), next_node_number()
    with torch._C.DisableTorchFunction():
        for it in results:
            while isinstance(it, Tensor):  # each transform has a wrapper with a graph of its own
                waiting.append(it.grad_fn)
                wraps = torch._C._functorch.is_functorch_wrapped_tensor(it)
                it = torch._C._functorch.get_unwrapped(it) if wraps else None
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and number <= node._sequence_nr() < end:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


class PlainTensorMode(TorchDispatchMode):
    """A dispatch mode that lets subclasses go first, and then gets what they ask of torch."""

    def run(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():  # those rules have had their turn
            if is_recorded():  # a subclass may try an operator on fake tensors, to learn a shape
                return func(*args, **kwargs)
            if any(it.__torch_dispatch__ is not Tensor.__torch_dispatch__ for it in types):
                return NotImplemented
            if func.name().startswith("aten::conv") and "convolution" not in func.name():
                with self:  # in inference mode, torch's conv2d arrives whole
                    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                        return result
            return self.run(func, *args, **kwargs)


def checkpoint_also_as(operator: Any, other: Callable[..., tuple[Any, ...]]) -> None:
    """Ask a policy that would recompute `operator` about the call that `other` returns too."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        policy: Any

        def ask_twice(context: Any, *_: Any) -> Any:
            answer = policy(context, func, *args)
            is_default = answer in (False, checkpoint.CheckpointPolicy.PREFER_RECOMPUTE)
            return policy(context, *other(*args)) if is_default else answer

        # In torch 2.13 the second mode follows the first's answers, and has no policy.
        policy, mode.policy_fn = getattr(mode, "policy_fn", None), ask_twice
        try:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        finally:
            mode.policy_fn = policy

    for mode in (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode):
        operator.register_torch_dispatch(mode, rule)


# torch's own convolutions. All of them, TorchScript's too, come down to the first two operators.

ATEN_FORWARD, ATEN_BACKWARD = "_convolution", "convolution_backward"
ATEN_CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten._convolution.default
TorchConvModule = torch.nn.modules.conv._ConvNd


def close_library(library: torch.library.Library) -> None:
    """Take its kernels out of the dispatcher."""
    library._destroy()


def torch_takes_channels_last(x: Tensor, w: Tensor, *options: Any) -> bool:
    """Return whether torch's output and gradients are channels-last, as compiled code expects."""
    backend = torch._C._select_conv_backend(x, w, None, *options)
    if w.dim() == 3:
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    found = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return found != torch.contiguous_format


def would_use_cudnn(x: Tensor, w: Tensor, *options: Any) -> bool:
    return torch._C._select_conv_backend(x, w, None, *options).name.startswith("Cudnn")


def in_eager_backward() -> bool:
    """Return whether autograd is running torch's convolution node, and not a compiled graph."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name().startswith("ConvolutionBackward")


class ConvModule(TorchConvModule):
    """The base of torch's convolution modules, with public names for what a subclass needs.

    Each name has a prefix, since a user's class may share the layer and have names of its own.
    """

    triton_rank: int
    triton_convolve: Callable[[Tensor, Tensor, Tensor | None], Tensor]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.triton_convolve(input, weight, bias)

    def triton_pad_widths(self) -> list[int]:
        return self._reversed_padding_repeated_twice

    def triton_output_padding(self, input: Tensor, output_size: list[int] | None) -> list[int]:
        options = self.stride, self.padding, self.kernel_size, self.triton_rank, self.dilation
        return self._output_padding(input, output_size, *options)  # type: ignore[operator]


# Triton's compiler and launcher.


def parameter_kinds(kernel: triton.JITFunction) -> Iterator[tuple[bool, bool]]:
    """Yield for each parameter whether it is a constexpr, and whether it is specialised on."""
    return ((it.is_constexpr, not it.do_not_specialize) for it in kernel.params)


def hash_kernels(*values: Any, callers: tuple[int, ...] = ()) -> None:
    """Give each kernel among these the same key in the disk cache, whatever compiled before it.

    Triton 3.6 and 3.7 count a callee's global constants only if that callee is already hashed,
    so the callees go first. Pass a launch's arguments too, since they can hold a kernel.
    """
    for it in values:
        if isinstance(it, tuple):
            hash_kernels(*it, callers=callers)
        elif isinstance(it, JITCallable) and not it.hash and id(it) not in callers:
            callees = map(it.__globals__.get, it.fn.__code__.co_names)
            hash_kernels(*callees, callers=(*callers, id(it)))
            _ = it.cache_key


LaunchHandler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], bool | None]
_handlers: dict[int, list[LaunchHandler]] = {}  # by thread. The last one holds
_unwrapped: dict[type, Callable[..., Any]] = {}  # the `run` of each kind of kernel
_patching = threading.Lock()


@contextlib.contextmanager
def launches_go_to(handler: LaunchHandler) -> Iterator[None]:
    """Call `handler(kernel, grid, args, keywords)` for each `kernel[grid](...)` of this thread.

    The launch is made only if the handler returns True. Triton has no hook that can stop a launch,
    so its `run` is wrapped while any thread is inside such a block.
    """

    def wrapped(run: Callable[..., Any]) -> Callable[..., Any]:
        def handled(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            own = _handlers.get(threading.get_ident())
            if not own or own[-1](kernel, grid, args, keywords):
                return run(kernel, *args, grid=grid, warmup=warmup, **keywords)

        return handled

    with _patching:
        for kind in () if _handlers else KERNEL_TYPES:
            _unwrapped[kind], kind.run = kind.run, wrapped(kind.run)
        (own := _handlers.setdefault(threading.get_ident(), [])).append(handler)
    try:
        yield
    finally:
        with _patching:
            own.pop()
            if not own:
                del _handlers[threading.get_ident()]
            for kind in () if _handlers else KERNEL_TYPES:
                kind.run = _unwrapped.pop(kind)


def compile_kernel(kernel: triton.JITFunction, *args: Any, **options: Any) -> Any:
    try:
        compiled = kernel.warmup(*args, grid=(1,), **options)
    except Exception as error:
        if not _is_parser_race(error):
            raise
        compiled = kernel.warmup(*args, grid=(1,), **options)
    return compiled.result() if hasattr(compiled, "result") else compiled  # AsyncCompileMode's


def _is_parser_race(error: BaseException | None) -> bool:
    """Recognise how `ast.parse` fails in some Python 3.11s if another thread is in it too."""
    if isinstance(error, SystemError) and "AST constructor recursion depth" in str(error):
        return True
    return error is not None and _is_parser_race(error.__cause__)


def never_interpret() -> None:
    """Turn the interpreter off for this process, even if a file goes on to set TRITON_INTERPRET."""
    KNOBS.interpret = False


def is_skippable(error: BaseException) -> bool:
    """Return whether `triton.autotune` passes over a config that raises this."""
    if isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError):
        return True
    functions = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    interpreted_assert = functions[-1:] == ["_new_static_assert"]
    return interpreted_assert or (error.__cause__ is not None and is_skippable(error.__cause__))


def load_kernel(compiled: Any) -> None:
    """Put it on the current device. Triton 3.6 also builds its launcher now, with a C compiler."""
    if isinstance(compiled.run, functools.partial):  # what Triton keeps of an earlier failure
        compiled.run()  # raises it again


def build_launcher(compiled: Any) -> None:
    """Do the slow part of `load_kernel` with no GPU, so that it is in Triton's disk cache."""
    if triton.__version__.startswith("3.6."):
        with contextlib.suppress(Exception):  # with no GPU, there is no library to link it with
            CudaLauncher(compiled.src, compiled.metadata)


def has_launch_hooks() -> bool:
    """Return whether launches have hooks, as they do under Triton's profiler."""
    hook = KNOBS.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def direct_launch(
    compiled: Any, grid: tuple[int, ...], stream: Any, args: tuple[Any, ...]
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return a function and its arguments that launch with no hooks. Addresses may be integers."""
    launcher, no_hooks = compiled.run, (None, None, None)
    arguments = *grid, stream, compiled.function, compiled.packed_metadata, *no_hooks, *args
    needs = "global_scratch_size", "profile_scratch_size", "instrumentation_mode"
    if any(getattr(compiled.metadata, name, None) for name in needs):
        return launcher, arguments
    # With no scratch memory to allocate, the launcher only rearranges its arguments for a function
    # in C, in a way that differs between releases. Let a copy of it do that once.
    probe, rearranged = copy.copy(launcher), []
    probe.launch = lambda *passed: rearranged.extend(passed)
    probe(*arguments)
    return launcher.launch, tuple(rearranged)


def encoder_and_launcher(launch: Any) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Split what `direct_launch` gives in two, for a kernel that takes tensor descriptors.

    The first encodes each descriptor, and returns the arguments of the second. So they can be kept.
    """
    cells = dict(zip(launch.__code__.co_freevars, launch.__closure__, strict=True))
    launcher = cells["launcher"].cell_contents
    cells["launcher"] = types.CellType(lambda *encoded: encoded)
    closure = tuple(cells.values())
    return types.FunctionType(launch.__code__, launch.__globals__, closure=closure), launcher


def _convert_float(data: Any, source: Any, target: Any, rounding: Any) -> Any:
    """Let torch convert to and from e4m3. The interpreter rounds it wrongly, and has no NaN."""
    if source == tl.float8e4nv:
        values = torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
        return values.astype(interpreter_module._get_np_dtype(target))
    if (source, target) == (tl.float32, tl.float8e4nv):
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return _tritons_convert_float(data, source, target, rounding)


_tritons_convert_float = interpreter_module._convert_float
interpreter_module._convert_float = _convert_float


class AbsentGpu:
    """As much of a driver as Triton needs to specialise and compile a kernel."""

    def __init__(self, arch: int | str) -> None:
        """Target NVIDIA by a number such as 90, or AMD by a name such as "gfx942"."""
        nvidia = isinstance(arch, int)
        self.target = GPUTarget("cuda", arch, 32) if nvidia else GPUTarget("hip", arch, 64)

    def activate(self) -> None:
        """Make this Triton's driver for the rest of this process."""
        triton.runtime.driver.set_active(self)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def get_current_device(self) -> int:
        return hash(self.target.arch)  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0
