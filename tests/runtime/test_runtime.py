"""Recording a launcher, laying its workspace out, and keeping and replaying its plan."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import triton_conv as tc
from tests.helpers import (
    DEVICE,
    VIEWS,
    assert_right,
    check,
    check_layer,
    layer_case,
    random_case,
    run_python,
    with_data,
)
from triton_conv.autotune import registry
from triton_conv.autotune.gpus import KNOWN
from triton_conv.bench.suites import SUITES
from triton_conv.lowering.passes import core_of
from triton_conv.runtime import cache, dispatch, recorder, tensors
from triton_conv.runtime.fake_tensor import Unrecordable
from triton_conv.runtime.gradients import gradient_plans
from triton_conv.runtime.plan import sketch
from triton_conv.runtime.program import Launch, Pointer
from triton_conv.runtime.recorder import record
from triton_conv.runtime.replay import Replay

TABLE = torch.arange(4.0, device=DEVICE)


@triton.jit
def add_kernel(a_ptr, b_ptr, sum_ptr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(sum_ptr + i, tl.load(a_ptr + i) + tl.load(b_ptr + i))


def replay_of(launcher, *operands):
    program = record(launcher, [*map(tensors.meta_like, operands)], operands[0].device)
    return Replay(program, operands[0].device).run


@pytest.mark.quick
def test_a_replay_does_what_the_launcher_would_on_new_tensors():
    def launcher(a, b, out):
        scratch = a.new_zeros((3, 4))
        add_kernel[(1,)](a[1], TABLE, scratch[1], SIZE=4)
        torch.mul(b, 2, out=scratch[2])
        add_kernel[lambda meta: (meta["SIZE"] // 4,)](scratch[1], b, sum_ptr=out[0], SIZE=4)
        out[1:].copy_(scratch.transpose(0, 1).reshape(3, 4))

    draws = [[torch.randn(s, device=DEVICE) for s in ((2, 4), (4,), (4, 4))] for _ in range(2)]
    replay = replay_of(launcher, *draws[0])
    for a, b, out in (*draws, [VIEWS["offset"](tensor) for tensor in draws[0]]):
        launcher(a, b, expected := torch.empty_like(out))
        replay(a, b, out)
        assert torch.equal(out, expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    "launcher",
    [
        lambda a, out: out.copy_(a + 1),
        lambda a, out: out.copy_(torch.relu(a)),
        lambda a, out: out.copy_(a[[0, 2, 1, 3]]),
        lambda a, out: a.item(),
        lambda a, out: add_kernel[(1,)](a, torch.ones(4, device=a.device), out, SIZE=4),
    ],
    ids=["arithmetic", "a function", "a gather", "a value", "torch's memory"],
)
def test_what_cannot_be_recorded(launcher):
    with pytest.raises((Unrecordable, TypeError)):
        replay_of(launcher, *torch.ones(2, 4, device=DEVICE))


def test_a_table_needs_its_rung_to_say_so():
    operands = [*torch.empty(2, 4, device="meta")]
    with pytest.raises(Unrecordable, match="keeps_tables"):
        record(lambda a, out: add_kernel[(1,)](a, TABLE, out, 4), operands, TABLE.device, False)


def test_a_launcher_runs_only_once(monkeypatch):
    rung, runs = registry.RUNGS["tiled"], []

    def launch(x, *rest, **keywords):
        runs.append(x)
        rung.launch(x, *rest, **keywords)

    monkeypatch.setitem(registry.RUNGS, "tiled", dataclasses.replace(rung, launch=launch))
    for seed in range(3):
        check(random_case((1, 2, 5, 5), (3, 2, 2, 2), seed=seed), "tiled")
    assert len(runs) == 1


@pytest.mark.parametrize("kernel", ["auto", *registry.RUNGS])
def test_every_pass_of_every_rung_is_recorded_whole(kernel):
    rung, plans = registry.RUNGS.get(kernel), []
    for problem in SUITES["cnn"] + SUITES["layers"]:
        if not (rung and dispatch.refusal(rung, core_of(problem), None)):
            plans.append(plan := sketch(problem, KNOWN["H100"], kernel, bias=True))
            plans += filter(None, gradient_plans(plan.target, (True, True, True)))
    assert plans and all(plan.launches for plan in plans)


@given(st.lists(st.lists(st.integers(0, 7), max_size=3), max_size=12), st.data())
def test_buffers_that_live_together_do_not_overlap(uses, data):
    sizes = {buffer: data.draw(st.sampled_from([0, 1, 256, 257, 2000])) for buffer in range(8)}
    pointers = [tuple(Pointer(buffer, 0, (), (), torch.uint8) for buffer in it) for it in uses]
    offsets, size = recorder.lay_out([Launch(None, (1, 1, 1), it, {}) for it in pointers], sizes)
    for now in range(len(uses)):
        live = set().union(*uses[: now + 1]) & set().union(*uses[now:])
        end = 0
        for buffer in sorted(filter(sizes.get, live), key=offsets.get):
            assert offsets[buffer] >= end and offsets[buffer] % 16 == 0
            end = offsets[buffer] + sizes[buffer]
        assert end <= size


def test_the_cache_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 2)
    w = torch.ones(1, 1, 1, device=DEVICE, requires_grad=True)
    for length in (2, 3, 4):
        tc.conv1d(x := torch.ones(1, 1, length, device=DEVICE), w).sum().backward()
    assert [plan.problem.W for plan in cache.plans.values()] == [3, 4]
    held = [weakref.ref(x), weakref.ref(w)]
    del x, w
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_training_step_is_one_lookup_and_then_reuses_its_plans(plans_run):
    case = layer_case((2, 2, 6, 5), (3, 2, 3, 2), 2, 1)
    for _ in range(2):
        assert_right(case.convolve(), case)
    assert len(cache.plans) == 1 and len(plans_run) == 6 and plans_run[:3] == plans_run[3:]


def test_a_config_that_is_changed_or_reordered_is_the_one_that_runs(plans_run):
    case = layer_case((1, 2, 6, 6), (3, 2, 3, 3))
    blocks = {"BLOCK_TAPS": 16, "BLOCK_PIXELS": 64, "BLOCK_K": 32, "ALONG_PIXELS": False}
    config = triton.Config(blocks)
    for pixels in (64, 128):
        blocks["BLOCK_PIXELS"] = pixels
        plans_run.clear()
        assert_right(case.convolve("implicit_gemm", config=config), case)
        assert plans_run[0].config.kwargs == blocks and plans_run[0].config is not config


def test_one_tensor_may_be_two_operands():
    case = random_case((2, 2, 3, 3), (2, 2, 3, 3), 1, 1)
    check(with_data(case, w=case.x), "tensor_core")
    check(case, "tensor_core")


def test_a_plan_made_in_inference_mode_serves_training():
    case = layer_case((1, 2, 6, 6), (3, 2, 3, 3))
    with torch.inference_mode():
        assert with_data(case, dy=None).convolve().is_inference()
    assert_right(case.convolve(), case)


def test_a_thread_that_outlives_the_script_can_make_a_plan():
    script = f"""if True:
        import threading, torch, triton_conv as tc
        def serve():
            threading.main_thread().join()
            x = torch.ones(1, 1, 3, device="{DEVICE}")
            print(tc.conv1d(x, x).item())
        threading.Thread(target=serve).start()
    """
    done = run_python("-c", script, TRITON_INTERPRET=str(int(DEVICE == "cpu")))
    assert done.stdout == "3.0\n", done.stderr


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (torch.Tensor.half, "dtype"),
        (lambda w: w[:1], r"weight has shape \[1, 2, 2, 2\], but should have \[3"),
    ],
    ids=["dtype", "shape"],
)
def test_a_weight_that_changes_before_the_backward_pass_is_refused(change, error):
    case = random_case((1, 2, 5, 5), (3, 2, 2, 2))
    y = tc.conv2d(case.x.requires_grad_(), case.w)
    case.w.data = change(case.w.data)
    with pytest.raises((TypeError, ValueError), match=error):
        y.sum().backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_of_zeros_that_has_no_memory(create_graph):
    case = random_case((1, 2, 5, 5), (3, 2, 2, 2))
    y = tc.conv2d(case.x, case.w.requires_grad_())
    assert not torch.autograd.grad(y.sgn().sum(), case.w, create_graph=create_graph)[0].any()


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core"])
def test_a_plan_serves_misaligned_views_too(kernel):
    case = layer_case((2, 16, 4, 4), (16, 16, 3, 3), 1, 1, layout="channels_last")
    expected = check_layer(case, kernel)
    for name in ("x", "w", "bias", "dy"):
        tensor = getattr(case, name)
        shifted = tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1)
        results = with_data(case, **{name: shifted.copy_(tensor)}).convolve(kernel)
        assert_right(results, case)
        assert torch.equal(results[0], expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_threads_on_their_own_streams_share_a_plan_and_nothing_else(kernel):
    cases = [random_case((4, 32, 40, 40), (32, 32, 5, 5), seed=seed) for seed in range(4)]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [case.convolve(kernel) for _ in range(30)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(cases)) as threads:
        for case, results in zip(cases, threads.map(work, cases), strict=True):
            assert_right(results[0], case)
            assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.gpu
def test_torch_compiles_own_graphs_can_hold_the_first_call():
    from triton_conv.kernels.fft.dft import dft_matrices

    torch.compiler.reset(), dft_matrices.cache_clear()
    case = random_case((1, 4, 20, 20), (4, 4, 5, 5))
    run = torch.compile(lambda x, w: tc.conv2d(x, w, kernel="fft"), mode="reduce-overhead")
    for _ in range(4):
        assert_right(run(case.x.normal_(), case.w), case)
