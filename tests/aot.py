"""Compile what the launchers would launch, for a GPU that need not be present.

Run as `python -m tests.aot ARCH [SCOPE]`, without the interpreter. Prints a JSON line a kernel.
"""

import dataclasses
import functools
import json
import re
import sys

import torch
import triton
import triton.language as tl

from tests.helpers import auto_takes, config_with
from triton_conv.autotune.gpus import KNOWN, Gpu
from triton_conv.autotune.registry import RUNGS
from triton_conv.bench.suites import LONG, RANKED, SUITES
from triton_conv.bench.zoo import ZOO
from triton_conv.core.problem import NextNorm, describe
from triton_conv.lowering.passes import core_of
from triton_conv.runtime import internals, machine_code
from triton_conv.runtime.compiling import variants_of
from triton_conv.runtime.dispatch import refusal
from triton_conv.runtime.gradients import gradient_plans
from triton_conv.runtime.plan import make_plan, sketch
from triton_conv.runtime.target import dense_target
from triton_conv.testing import source
from triton_conv.testing.launches import dry_run

PROBLEMS = {
    "ranked": RANKED,
    "sizes of one": describe((1, 1, 1, 1), (1, 1, 1, 1)),
    "every option": describe((2, 33, 34, 41), (34, 33, 3, 3), (2, 3), (4, 5), 2),
    "wide indices": describe((3, 1, 32768, 32768), (1, 1, 1, 1), 4096),
    "largest tile": describe((1, 40, 256, 256), (40, 40, 64, 64)),
    "flat filter": describe((1, 1, 64, 999), (2, 1, 1, 32), dilation=(1, 4)),
    "fp16": describe((2, 128, 14, 14), (128, 128, 3, 3), padding=1, dtype=torch.float16),
    "bf16": describe((2, 3, 14, 14), (40, 3, 3, 3), dtype=torch.bfloat16),
    "transposed volume": describe((2, 16, 5, 6, 7), (16, 24, 3, 3, 3), 2, 1, output_padding=1),
    "short phases": describe((8, 64, 14, 14), (64, 256, 3, 3), 2, 1, output_padding=1),
    "fused": dataclasses.replace(
        ZOO["vae-128"],
        dtype=torch.bfloat16,
        layout="channels_last",
        activation="gelu",
        has_residual=True,
        has_norm=True,
    ),
    "fp8": dataclasses.replace(
        ZOO["vae-512"],
        precision="fp8",
        has_residual=True,
        next_norm=NextNorm(32, 1e-6, "silu"),
        dtype=torch.bfloat16,
        layout="channels_last",
    ),
    "large depthwise": SUITES["cnn"][-1],
    "fp16 depthwise": dataclasses.replace(SUITES["cnn"][-1], dtype=torch.float16),
    "sequence": describe((2, 520, 99), (520, 1, 4), 1, "causal", 1, 520, layout="channels_last"),
    "long signal": LONG["hyena"],
    "long image": LONG["psf-63"],
    "long, strided": describe((2, 2, 9000), (3, 2, 300), 3, 40, dtype=torch.bfloat16),
    "wide 3x3": ZOO["vae-512"],
    "ragged 3x3": describe((1, 5, 3, 9), (3, 5, 3, 3), padding=(0, 2)),
}
ONLY = {"short phases": "tma", "transposed volume": "tma", "fused": "tma", "fp8": "tma"}
ONLY |= {"flat filter": "fft", "sequence": "depthwise"}
ONLY |= {"largest tile": "fft", "large depthwise": "depthwise", "fp16 depthwise": "depthwise"}
ONLY |= dict.fromkeys(["long signal", "long image", "long, strided"], "polyphase")
ONLY |= dict.fromkeys(["wide 3x3", "ragged 3x3"], "winograd")
# The problems of each scope, by rung. A rung that is not named gets "every option".
SCOPES = {
    "all": dict.fromkeys([*RUNGS, "gradients"], PROBLEMS)
    | {"guard": ["ranked", "every option", "sizes of one"]}
    | {it: [name for name in ONLY if ONLY[name] == it] for it in ("polyphase", "winograd")},
    "what differs": {  # between GPUs: tensor cores, and shared memory
        "tensor_core": ["ranked", "every option", "fp16", "bf16"],
        "tma": ["ranked", "fused", "fp8"],
        "fft": ["ranked", "largest tile"],
        "depthwise": ["sizes of one", "large depthwise"],
        "polyphase": ["long image"],
        "winograd": ["wide 3x3"],
        "gradients": ["ranked", "fp16"],
    },
    "each kernel": {
        "tensor_core": ["every option", "fp16"],
        "tma": ["transposed volume", "fused", "fp8"],
        "depthwise": ["sizes of one", "sequence"],
        "polyphase": ["long signal", "long, strided"],
        "winograd": ["ragged 3x3"],
        "gradients": ["every option", "sizes of one", "fp16"],
    },
}
OTHER_GRADIENTS = (
    (
        "tma",
        describe(
            (9, 64, 8, 70),
            (64, 64, 3, 3),
            2,
            dtype=torch.bfloat16,
            layout="channels_last",
            pass_="weight_gradient",
        ),
    ),
    ("pointwise", describe((9, 64, 8, 8), (64, 64, 1, 1), pass_="weight_gradient")),
    ("depthwise", describe((2, 8, 9, 9), (8, 1, 3, 3), 2, groups=8, output_padding=0)),
    ("depthwise", dataclasses.replace(PROBLEMS["sequence"], pass_="backward", activation="silu")),
    ("polyphase", describe((2, 1, 9000), (1, 1, 300), pass_="weight_gradient")),
)
OTHERS = {
    "75": Gpu("Tesla T4", (7, 5), 40),
    "gfx942": Gpu("AMD Instinct MI300X", (9, 4), 304, True),
}


def problems_for(rung, scope):
    names = SCOPES[scope].get(rung, ["every option"])
    return [(name, PROBLEMS[name]) for name in names if ONLY.get(name, rung) == rung]


def compile_plan(plan):
    return [it.compile() for it in {it.key: it for it in variants_of(plan.program)}.values()]


def compile_gradients(problem, gpu):
    """The input's gradient runs a forward rung: it is here for a stride, which adds a kernel."""
    plan = sketch(problem, gpu, "tensor_core" if problem.C > 1 else "depthwise", bias=True)
    plans = gradient_plans(plan.target, (max(problem.stride) > 1, True, True))
    return [kernel for it in plans if it for kernel in compile_plan(it)]


@triton.jit
def forgets_ieee(ptr):
    pointers = ptr + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers + 4096)))


def patches_lie_along_pixels(kernel, config):
    """Whether the block of patches in shared memory has the pixels as its fastest axis."""
    ir, pixels, taps = kernel.asm["ttgir"], config["BLOCK_PIXELS"], config["BLOCK_TAPS"]
    for shape, order in ((f"{pixels}x{taps}", "[0, 1]"), (f"{taps}x{pixels}", "[1, 0]")):
        if found := re.search(rf"local_alloc.*<\d+x{shape}xf32, (#shared\d*)", ir):
            return order in re.search(rf"^{found[1]} = .*", ir, re.MULTILINE)[0]
    raise AssertionError("no block of patches is staged in shared memory")


def report(rung, problem, kernel, **facts):
    tensor_core = re.search(r"\btf32\b|\b(wg)?mma\.|tcgen05", kernel.asm["ptx"])
    facts |= {
        "rung": rung,
        "kernel": kernel.name,
        "problem": problem,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
    }
    if kernel.name == "tma_wgrad_kernel":  # its file says why no operand may be in registers
        assert not re.search(r"warp_group_dot .*dot_op", kernel.asm["ttgir"])
    if kernel.name == "persistent_kernel" and "wgmma" in kernel.asm["ptx"]:  # its MMAs overlap
        assert "pendings = 1" in kernel.asm["ttgir"]
    if kernel.name in ("forward_kernel", "inverse_kernel"):  # see `transform` in fft/forward.py
        assert "m64n8k" not in kernel.asm["ptx"]
    print(json.dumps(facts | {"tensor_core": bool(tensor_core)}))


def other_gpu(arch):
    """Whatever is not refused, with both gradients. Prints each kernel's bytes of spills."""
    gpu = OTHERS[arch]
    internals.AbsentGpu(arch if gpu.amd else int(arch)).activate()
    dense = describe((32, 128, 28, 28), (128, 128, 3, 3), padding=1)
    calls = [(name, dense) for name in ("auto", *RUNGS) if name != "depthwise"]
    calls += [
        ("auto", dataclasses.replace(dense, dtype=torch.float16)),
        ("auto", SUITES["cnn"][-1]),
    ]
    for name, problem in calls:
        try:
            plan = sketch(
                problem, gpu, name, config_with(name, maxnreg=168) if "gemm" in name else None
            )
        except ValueError as error:
            print(json.dumps({"asked": name, "refusal": str(error)}))
            continue
        for it in (plan, *gradient_plans(plan.target, [name == "auto"] * 3)):
            for kernel in compile_plan(it) if it else ():
                facts = {"asked": name, "rung": it.rung.name, "shared": kernel.metadata.shared}
                print(json.dumps(facts | {"spills": spilled_bytes(kernel)}))


def without_fusion():
    """Prints the fp32 instructions of the scalar kernels, if Triton fuses no `a * b + c` itself."""
    internals.never_interpret()
    internals.AbsentGpu(90).activate()
    x, w = torch.empty(1, 4, 9, 9, device="meta"), torch.empty(4, 4, 3, 3, device="meta")
    for name in ("naive", "tiled", "winograd"):
        program = source.load(name=f"tutorials/programs/{name}.py")
        launches = dry_run(functools.partial(program.conv2d, x, w)).launches[:1]
        if name != "winograd":
            launches += variants_of(sketch(describe(x.shape, w.shape), None, name).program)[-1:]
        for it in launches:
            options = it.options | {"enable_fp_fusion": False}
            kernel = internals.compile_kernel(it.kernel, *it.args, **options)
            code = machine_code.instructions(kernel)
            print(json.dumps({"name": name} | {it: code[it] for it in ("FFMA", "FMUL", "FADD")}))


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    return machine_code.resources(kernel).spilled


def main(arch, scope):
    internals.AbsentGpu(arch).activate()
    gpu = next(gpu for gpu in KNOWN.values() if gpu.capability == divmod(arch, 10))
    report("control", None, internals.compile_kernel(forgets_ieee, torch.float32))
    for rung in RUNGS.values():
        for name, problem in problems_for(rung.name, scope):
            if refusal(rung, core_of(problem), gpu):
                continue
            for kernel in compile_plan(sketch(problem, gpu, rung.name, bias=name != "ranked")):
                report(rung.name, name, kernel)

    with auto_takes("fft"):  # the guard's kernels
        for name, problem in problems_for("guard", scope):
            plan = sketch(problem, gpu, bias=True)
            for it in (plan, *gradient_plans(plan.target, (False, scope == "all", False))):
                for kernel in compile_plan(it) if it else ():
                    report("guard", name, kernel)

    with auto_takes("winograd"):
        for name, problem in problems_for("winograd", scope)[:1]:
            for kernel in compile_plan(sketch(problem, gpu, bias=True)):
                report("guard", name, kernel)

    for name, problem in problems_for("gradients", scope):
        for kernel in compile_gradients(problem, gpu):
            report("gradients", name, kernel)

    for name, problem in OTHER_GRADIENTS if arch >= 90 else OTHER_GRADIENTS[1:]:
        for kernel in compile_plan(sketch(problem, gpu, name, bias=True)):
            report("gradients", name, kernel)

    # What only the compiler asks for: a part of a norm, and moments from either kernel.
    layer = dataclasses.replace(PROBLEMS["fused"], has_residual=False, has_moments=True)
    target = dense_target(layer, gpu)
    x, w, bias, _, _, scale, _, *moments = target.inputs
    target = target._replace(inputs=[x, w, bias, None, None, scale, None, *moments])
    for name in ("tma", "pointwise") if arch >= 90 else ("pointwise",):
        for kernel in compile_plan(make_plan(target._replace(kernel=name))):
            report(name, "fused", kernel)

    rung = RUNGS["implicit_gemm"]
    for along in (True, False):
        config = config_with(rung.name, ALONG_PIXELS=along)
        _, kernel = compile_plan(sketch(RANKED, gpu, rung.name, config))  # the first repacks
        got = patches_lie_along_pixels(kernel, config.kwargs)
        report(rung.name, "ranked", kernel, layout_as_asked=got == along)


if __name__ == "__main__":
    other_gpu(sys.argv[1]) if sys.argv[1] in OTHERS else main(int(sys.argv[1]), sys.argv[2])
