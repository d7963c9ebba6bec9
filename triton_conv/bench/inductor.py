"""The Triton convolution that torch.compile writes, with no cuDNN or cuBLAS in its search."""

import functools

import torch

from triton_conv.bench.case import Call, Case, Unavailable

OPTIONS: dict[str, str | int | bool] = {
    "max_autotune": True,
    "max_autotune_conv_backends": "TRITON",
    "max_autotune_gemm_backends": "TRITON",  # it turns some 1x1 layers into matrix products
    "test_configs.autotune_choice_name_regex": "^triton",  # and offers cuBLAS for the others
    "autotune_num_choices_displayed": 0,
}


def build(case: Case) -> Call:
    if not case.x.is_cuda:
        raise Unavailable("needs a GPU")
    if case.backward or case.problem.transposed:
        raise Unavailable("its template is for plain forward passes")
    torch.compiler.reset()
    call = case.in_torch(functools.partial(torch.compile, dynamic=False, options=OPTIONS))
    try:
        call()
    except RuntimeError as error:
        if "NoValidChoicesError" in str(error):
            raise Unavailable("its template does not take this problem") from None
        raise
    return call
