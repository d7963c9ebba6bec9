"""Checks of the compiled path with no GPU: kernels compile for an H100, and launches are noted.

Run as `python -m tests.stand_in_gpu CHECK...`, without the interpreter. A check that fails raises.
"""

import gc
import os
import sys
import threading
import time
import weakref

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import functools

import pytest
import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITCallable

import triton_conv as tc
from tests.helpers import auto_takes
from tools.measure import models
from triton_conv.autotune import gpus, select
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs import depthwise, polyphase
from triton_conv.bench.case import Case
from triton_conv.bench.suites import SUITES
from triton_conv.core.problem import describe
from triton_conv.kernels.common import boxes
from triton_conv.kernels.common.epilogue import Output
from triton_conv.runtime import cache, compiling, internals, replay, tensors
from triton_conv.runtime.gradients import gradient_plans
from triton_conv.runtime.plan import sketch
from triton_conv.runtime.program import Launch, replaced

H100, STREAM = gpus.KNOWN["H100"], 77
launches, compiled = [], {}  # (kernel, grid, stream, hook, arguments); the thread, by kernel's hash
loaders = set()  # the threads that loaded a kernel
too_large = set()  # the names of kernels that cannot load


class Launcher:
    """As Triton's: Python that passes its arguments on, in another order, to a function in C."""

    def __init__(self, kernel):
        owner = weakref.ref(kernel)

        def launcher(function, metadata, grid, stream, hook, args):
            kernel = owner()
            assert kernel, "Triton unloads a kernel when its object dies"
            assert (function, metadata) == (kernel.hash, kernel.packed_metadata)
            args = replaced(args, torch.Tensor.data_ptr, torch.Tensor)
            launches.append((kernel, grid, stream, hook, args))

        self.launch = lambda *args: launcher(*args)  # the layer that would encode descriptors

    def __call__(self, x, y, z, stream, function, metadata, launch_metadata, enter, leave, *args):
        self.launch(function, metadata, (x, y, z), stream, enter, args)


def install():
    def load(kernel, tritons_own=CompiledKernel._init_handles):
        if kernel.name in too_large:
            tritons_own(kernel)  # it finds no shared memory, and raises
        loaders.add(threading.get_ident())
        kernel.function, kernel._run = kernel.hash, Launcher(kernel)

    def note(metadata, **_):
        compiled[metadata["hash"]] = threading.get_ident()

    driver = internals.AbsentGpu(90)
    driver.launcher_cls, triton.compiler.compiler.max_shared_mem = lambda *_: None, lambda _: -1
    driver.activate()
    CompiledKernel._init_handles = load
    triton.knobs.compilation.listener = note
    gpus.gpu_of, internals.current_stream = lambda device: H100, lambda device: STREAM
    tensors.INTERPRETED = True  # so that CPU tensors are accepted


def launched(call):
    launches.clear()
    call()
    return [launch for launch in launches if launch[0].name != "copy_kernel"]


def a_replay_passes_what_the_launcher_does():
    """Scratch addresses differ, so only those of the operands are compared."""
    for name in ("naive", "tensor_core", "fft"):
        problem = describe((2, 16, 9, 9), (16, 16, 3, 3))
        for case in (Case.random(problem, "cpu", bias=True) for _ in range(2)):
            y, config = case.poisoned_output(), sketch(problem, H100, name).config
            operands = case.x, case.w, case.bias, y
            arguments = case.x, case.w, Output(y, case.bias), problem, config
            known = {tensor.data_ptr() for tensor in operands}

            def visible(launch, known=known):
                kernel, grid, *_, args = launch
                hidden = replaced(args, lambda it: it if it < 2**20 or it in known else -1, int)
                return kernel.name, grid, hidden

            plain = launched(lambda: RUNGS[name].launch(*arguments))  # noqa: B023
            again = launched(lambda: case.convolve(name, out=y))  # noqa: B023
            assert plain and [*map(visible, plain)] == [*map(visible, again)]
            assert {launch[2:4] for launch in again} == {(STREAM, None)}

    # A misaligned view gets kernels of its own, and Triton's profiler still sees each launch.
    case = Case.random(problem, "cpu")
    shifted = torch.zeros(case.x.numel() + 1)[1:].view_as(case.x)
    usual, other = (
        launched(lambda x=x: tc.conv2d(x, case.w, kernel="tensor_core")) for x in (case.x, shifted)
    )
    aligned = [sum(map(bool, it[0][0].src.attrs.values())) for it in (usual, other)]
    assert aligned[1] == aligned[0] - 1
    triton.knobs.runtime.launch_enter_hook.add(print)
    hooked = launched(lambda: tc.conv2d(case.x, case.w, kernel="tensor_core"))
    assert [launch[3] for launch in hooked] == [triton.knobs.runtime.launch_enter_hook] * 3


def a_launcher_compiles_with_sizes_of_one():
    """Called directly, Triton makes a constant of every 1, also inside a record."""
    for name in ("implicit_gemm", "tensor_core", "tma", "pointwise", "fft_repair", "winograd"):
        R = 3 if name == "winograd" else 1
        case = Case.random(describe((1, 16, R, 70), (16, 16, R, 3)), "cpu")
        arguments = case.x, case.w, Output(case.poisoned_output()), case.problem
        config = RUNGS[name].space.default(case.problem, H100)
        assert launched(functools.partial(RUNGS[name].launch, *arguments, config))


def a_script_keeps_its_kernels_alive():
    x, w = torch.zeros(1, 2, 5, 5), torch.zeros(3, 2, 3, 3)
    (kernel,) = (it[0].src.fn for it in launched(lambda: tc.conv2d(x, w, kernel="naive")))
    kernel.device_caches.clear()
    launches.clear()
    gc.collect()
    assert len(launched(lambda: tc.conv2d(x, w, kernel="naive"))) == 1


def falling_back(work):
    """`auto` picks `tensor_core`, whose GEMMs cannot load. Returns the kernels that ran."""
    too_large.update(["tensor_core_kernel", "tensor_core_wgrad_kernel"])
    x, w = torch.zeros(2, 16, 9, 9), torch.zeros(16, 16, 3, 4)  # which `winograd` cannot take
    with auto_takes("tensor_core"):
        names = {launch[0].name for launch in launched(lambda: work(x, w))}
    assert not names & too_large
    return names


def warm_up_falls_back():
    def work(x, w):
        tc.warm_up(tc.conv2d, x.requires_grad_(), w.requires_grad_())
        count = len(compiled)
        tc.conv2d(x, w).sum().backward()
        assert len(compiled) == count

    assert {"pointwise_kernel", "pointwise_wgrad_kernel"} <= falling_back(work)


def the_first_backward_pass_falls_back():
    def work(x, w):
        y = tc.conv2d(x.requires_grad_(), w.requires_grad_())
        launches.clear()
        y.sum().backward()

    assert {"pointwise_kernel", "pointwise_wgrad_kernel"} <= falling_back(work)


def a_prepared_layer_falls_back():
    def work(x, w):
        with pytest.warns(UserWarning, match="transform its weight in every call"):
            tc.prepare(w, x.shape)(x)

    assert "pointwise_kernel" in falling_back(work)
    too_large.add("split_kernel")  # now the work on the weight fails too
    assert "pointwise_kernel" in falling_back(lambda x, w: work(x, w[:8]))


def a_named_rung_falls_back_to_its_default_alone():
    def work(x, w):
        for config in (None, RUNGS["tensor_core"].space.configs[4]):
            with pytest.raises(triton.OutOfResources):
                tc.conv2d(x, w, kernel="tensor_core", config=config)

    assert not falling_back(work)


def variants(plans):
    return {it.key for plan in plans if plan for it in compiling.variants_of(plan.program)}


def sizes_are_run_time_values():
    """With one config, every batch and image size of a layer takes the same kernels."""
    sizes = (1, 33, 35), (2, 48, 64), (16, 96, 47), (3, 128, 112)
    for name, rung in RUNGS.items():
        groups = 16 if name == "depthwise" else 1
        R = 9 if name == "polyphase" else 3
        for config in depthwise.CONFIGS if name == "depthwise" else [None]:
            found = []
            for N, H, W in sizes:
                problem = describe((N, 16, H, W), (16, 16 // groups, R, R), 1, 1, 1, groups)
                config = config or rung.space.default(problem, H100)
                plan = sketch(problem, H100, name, config, bias=True)
                found.append(variants([plan]))
            # The exceptions: wide loads or not, a strip's height, and a box's shape.
            spare = {"im2col": 2, "fft_repair": 1, "depthwise": 1, "tma": 2}.get(name, 0)
            assert len(set().union(*found)) <= len(found[0]) + spare, name

    signals = (describe((N, 2, H * W), (2, 2, 300), 1, 9) for N, H, W in sizes)
    found = [
        variants([sketch(it, H100, "polyphase", polyphase.TRANSFORM_ON_CHIP)]) for it in signals
    ]
    assert len(set().union(*found)) == len(found[0])

    for name in ("tensor_core", "fft"):  # and so do its gradients, as far as their configs stay
        found = []
        for N, H, W in ((8, 57, 61), (8, 64, 64), (9, 64, 55), (7, 66, 70)):
            plan = sketch(describe((N, 32, H, W), (32, 32, 5, 5), 1, 2), H100, name, bias=True)
            found.append(variants(gradient_plans(plan.target, (True, True, True))))
        spare = 3 if name == "fft" else 2  # the ranges and the parts, with wide loads or not
        assert len(set().union(*found)) <= len(found[0]) + spare, name


def few_kernels_for_many_sizes():
    for name, most in (
        ("Four layers, 8 image sizes", 24),  # eleven are for `winograd` and the guard
        ("Whisper's two layers, fp16, 10 lengths", 8),
    ):
        work = models.WORKLOADS[name]
        model = tc.convert(work.build().to(work.dtype))
        compiled.clear()
        with torch.no_grad():
            for shape in work.shapes:
                x = torch.empty(shape, dtype=work.dtype)
                for layer in model[::2]:
                    x = layer(x)
        assert 0 < len(compiled) <= most, (name, len(compiled))


def a_new_length_reuses_the_choice_the_kernels_and_the_script():
    """And a thousand lengths leave no more objects behind than the cache's bound allows."""
    cache.MOST_PLANS = 16
    memory, w = (torch.empty(it, dtype=torch.float16) for it in (2**21, (64, 64, 7)))

    def run(lengths):
        for length in lengths:
            tc.conv1d(memory[: 64 * length].view(1, 64, length), w, padding=3)
            assert launches
            launches.clear()
        boxes.best_box.cache_clear()  # it has a bound of its own
        gc.collect()
        slow_steps = select.best_of_class.cache_info(), replay._bytecode.cache_info()
        return len(compiled), *(it.misses for it in slow_steps), len(gc.get_objects())

    *work, objects = run(range(24_000, 24_032))
    *later_work, later_objects = run(range(24_032, 25_032))
    assert later_work == work and later_objects < objects + 100, (later_work, later_objects)


def warm_up_leaves_nothing_to_compile():
    layers = torch.nn.Conv2d(16, 32, 3, 2, 1), torch.nn.BatchNorm2d(32), torch.nn.Conv2d(32, 16, 1)
    model = tc.convert(torch.nn.Sequential(*layers), kernel="tensor_core")
    x = torch.randn(2, 16, 9, 9)
    with torch.no_grad():
        tc.warm_up(model, x)
    for_inference = len(compiled)
    tc.warm_up(model, x)
    count = len(compiled)
    assert 0 < for_inference < count and not launches
    assert threading.get_ident() not in compiled.values() and loaders == {threading.get_ident()}
    assert len(set(compiled.values())) > 1 or len(os.sched_getaffinity(0)) == 1
    model(x).sum().backward()
    assert launches and len(compiled) == count


def a_race_in_the_parser_is_survived():
    parse, failures = triton.JITFunction.parse, []

    def racing(function):
        if function.__name__ == "unravel" and not failures:
            failures.append(function)
            raise SystemError("AST constructor recursion depth mismatch (before=354, after=153)")
        return parse(function)

    plan = sketch(describe((2, 16, 9, 9), (16, 16, 1, 1)), H100, "tensor_core")
    variant = compiling.variants_of(plan.program)[-1]
    triton.JITFunction.parse = racing
    triton.knobs.compilation.always_compile = True
    assert variant.compile().asm["cubin"] and failures


def cache_keys_do_not_depend_on_what_was_compiled_before():
    """Otherwise a process would not find on disk what an earlier one, or the tuner's, left."""
    modules = [it for name, it in sys.modules.items() if name.startswith("triton_conv.kernels")]
    functions = [f for it in modules for f in vars(it).values() if isinstance(f, JITCallable)]
    kernels = [it for it in functions if it.__name__.endswith("_kernel")]

    def key(kernel):
        launch = Launch(kernel, (1, 1, 1), (0,) * len(kernel.params), {})
        return compiling.variant_of(launch).kernel.cache_key

    def keys(order):
        for function in functions:  # as in a new process
            function.hash, function.used_global_vals = None, {}
        return {id(it): key(it) for it in order}

    together = keys(kernels)
    changed = [it.__name__ for it in kernels if keys([it])[id(it)] != together[id(it)]]
    assert kernels and not changed, changed

    # `prepare` launches with no program, and the guard passes kernels as arguments.
    problem = describe((2, 16, 9, 9), (16, 16, 3, 3))
    case, guarded = Case.random(problem, "cpu"), sketch(SUITES["board"][0], H100)
    for work in (
        lambda: case.prepared(kernel="tensor_core"),
        lambda: [it.compile() for it in compiling.variants_of(guarded.program)],
    ):
        keys([])
        work()
        hashed = [it for it in kernels if it.hash]
        changed = [it.__name__ for it in hashed if it.hash != together[id(it)]]
        assert hashed and not changed, changed


def large_filters():
    """Prints the seconds that each kernel takes to compile."""
    for name, R, S, stride, dilation in (
        *(
            ("depthwise", *it)
            for it in ((24, 24, 1, 1), (24, 3, 2, 1), (127, 127, 1, 1), (25, 25, 1, 5))
        ),
        ("fft_repair", 128, 128, 1, 1),
        ("fft_repair", 100, 127, 1, 1),
        ("fft", 65, 65, 1, 1),
        *(
            (name, 127, 127, 1, 1)
            for name in ("naive", "tiled", "im2col", "implicit_gemm", "tensor_core")
        ),
    ):
        groups = 4 if name == "depthwise" else 1
        problem = describe(
            (2, 4, 256, 256 - S % 2), (4, 4 // groups, R, S), stride, 3, dilation, groups
        )
        config = depthwise.depthwise_config(32, 128) if name == "depthwise" else None
        plan = sketch(problem, H100, name, config)
        for it in (plan, gradient_plans(plan.target, (False, True, False))[1]):
            for variant in {v.key: v for v in compiling.variants_of(it.program)}.values():
                start = time.monotonic()
                kernel = variant.compile()
                print(
                    f"{time.monotonic() - start:.1f}",
                    name,
                    R,
                    S,
                    kernel.name,
                    len(kernel.asm["ttir"]),
                )


if __name__ == "__main__":
    install()
    for check in sys.argv[1:]:
        globals()[check]()
