import triton
import triton.language as tl


@triton.jit
def row_words(planes: tl.tensor) -> tl.tensor:
    return tl.cast((planes + 15) // 16, tl.int64) * 32
