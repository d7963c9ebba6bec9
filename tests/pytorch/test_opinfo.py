"""The convolution samples that PyTorch tests itself with: outputs, gradients and errors."""

import functools

import pytest
import torch

import triton_conv as tc
from tests.helpers import DEVICE
from triton_conv.core.formats import DTYPE_NAMES, FORMATS

every_function = pytest.mark.parametrize(
    "name", [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
)


@functools.cache
def entries():
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # importing it freezes torch's flags
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.name.removeprefix("nn.functional."): op for op in op_db}


def results(function, sample, dtype, change=lambda tensor: tensor):
    """The output, and the gradients for a fixed output gradient."""
    tensors = [t for t in (sample.input, *sample.args) if t is not None]
    leaves = [change(t.detach().to(dtype)).requires_grad_() for t in tensors]
    y = function(*leaves, **sample.kwargs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(sample.input)
    return y, *torch.autograd.grad(y, leaves, change(dy.to(dtype)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@every_function
@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float16, marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_samples(name, dtype):
    op = entries()[name]
    samples = [*op.sample_inputs(DEVICE, dtype, requires_grad=False)]
    assert samples
    for sample in samples:
        ours, exact = results(getattr(tc, name), sample, dtype), results(op, sample, torch.float64)
        # As in the contract, a result of few elements can cancel: its scale is that of |x| and |w|.
        sizes = results(op, sample, torch.float64, torch.abs)
        for got, wanted, size in zip(ours, exact, sizes, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, dtype), sample
            scale = (wanted if wanted.numel() >= 64 else size).norm()
            allowed = FORMATS[DTYPE_NAMES[dtype]].allowed_error
            assert (got - wanted).norm() <= allowed * scale, sample


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d"])
def test_what_torch_refuses_is_refused(name):
    samples = [error.sample_input for error in entries()[name].error_inputs(DEVICE)]
    assert samples
    for sample in samples:
        operands = sample.input, *sample.args
        if {tensor.dtype for tensor in operands if tensor is not None} == {torch.float64}:
            operands = [tensor if tensor is None else tensor.float() for tensor in operands]
        with pytest.raises((TypeError, ValueError)):
            getattr(tc, name)(*operands, **sample.kwargs)
