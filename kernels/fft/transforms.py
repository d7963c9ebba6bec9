import triton
import triton.language as tl

from triton_conv.kernels.fft.waves import dot, dot_sum, halves, load_waves, scales


@triton.jit
def magnitude(block):
    return block.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def turn(block: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    """[PLANES * A, B] -> halves of [PLANES * B, A], so that the next product sums the other axis."""
    A: tl.constexpr = block.shape[0] // PLANES
    B: tl.constexpr = block.shape[1]
    return halves(block.reshape(PLANES, A, B).permute(0, 2, 1).reshape(PLANES * B, A))


@triton.jit
def spectrum_pointers(
    spectrum_ptr: tl.tensor, first_v: tl.constexpr, first_plane: tl.tensor, planes: tl.tensor,
    T: tl.constexpr, V: tl.constexpr, PLANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """To the frequencies (u, +v) and (u, -v) for V values of v: each [V * u, PLANES * 2]."""
    frequency = first_v * (T // 2) + tl.arange(0, V * T // 2)[:, None]
    pitch = tl.cdiv(planes, 16).to(tl.int64) * 32
    plus = spectrum_ptr + frequency * pitch + (2 * first_plane + tl.arange(0, 2 * PLANES)[None, :])
    return plus, plus + T * T // 4 * pitch


@triton.jit
def interleave(re: tl.tensor, im: tl.tensor, grow: tl.tensor) -> tl.tensor:
    """Two [PLANES * v, u] blocks -> [v * u, PLANES * 2], each plane at its true scale."""
    PLANES: tl.constexpr = grow.shape[0]
    F: tl.constexpr = re.numel // PLANES
    block = tl.join(re, im).reshape(PLANES, F, 2) * grow[:, None, None]
    return block.permute(1, 0, 2).reshape(F, PLANES * 2)


@triton.jit(do_not_specialize=["first_tile", "planes"])
def forward_kernel(
    source_ptr: tl.tensor, spectrum_ptr: tl.tensor, waves_ptr: tl.tensor,
    strides: tl.tuple, H: tl.tensor, W: tl.tensor, C: tl.constexpr,
    tiles: tl.tuple, first_tile: tl.tensor, planes: tl.tensor,
    STEP: tl.constexpr, PADDING: tl.constexpr,  # tile (i, j) starts at (i, j) * STEP - PADDING
    SPACING: tl.constexpr,  # between samples within the tile: a weight's dilation
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,  # samples to read, rounded up to a power of two
    T: tl.constexpr, PLANES: tl.constexpr, BLOCK: tl.constexpr, ROUNDS: tl.constexpr, ST: tl.constexpr
) -> None:  # fmt: skip
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    u = tl.arange(0, T // 2)
    cos_h, sin_h = load_waves(waves_ptr, row[:, None] * SPACING[0], u[None, :], T)
    if ROUNDS > 1 and BLOCK == T // 2:
        cos_w, sin_w = load_waves(waves_ptr, column[:, None] * SPACING[1], u[None, :], T)

    for round in tl.range(ROUNDS, num_stages=ST):
        first_plane = (round * tl.num_programs(0) + tl.program_id(0)) * PLANES
        plane = first_plane + tl.arange(0, PLANES)[:, None, None]
        tile, c = first_tile + plane // C, plane % C
        n, i, j = tile // tiles[1] // tiles[0], tile // tiles[1] % tiles[0], tile % tiles[1]
        top, left = i * STEP[0] - PADDING[0], j * STEP[1] - PADDING[1]
        corner = source_ptr + (
            n.to(tl.int64) * strides[0]
            + c.to(tl.int64) * strides[1]
            + top.to(tl.int64) * strides[2]
            + left.to(tl.int64) * strides[3]
        )
        h, w = top + row[None, :, None], left + column[None, None, :]
        inside = ((plane < planes) & (h >= 0) & (h < H)) & ((w >= 0) & (w < W))
        pointers = corner + (
            row[None, :, None].to(tl.int64) * strides[2]
            + column[None, None, :].to(tl.int64) * strides[3]
        )
        tile_values = tl.load(pointers, mask=inside, other=0.0)  # [PLANES, ROWS, COLUMNS]

        shrink, grow = scales(tl.max(tl.max(tl.abs(tile_values), 1), 1))
        lines = halves((tile_values * shrink[:, None, None]).reshape(PLANES * ROWS, COLUMNS))

        for first_v in tl.static_range(0, T // 2, BLOCK):
            v = first_v + tl.arange(0, BLOCK)
            if not (ROUNDS > 1 and BLOCK == T // 2):
                cos_w, sin_w = load_waves(waves_ptr, column[:, None] * SPACING[1], v[None, :], T)
            by_cos, by_sin = turn(dot(lines, cos_w), PLANES), turn(dot(lines, sin_w), PLANES)
            cc, sc = dot(by_cos, cos_h), dot(by_cos, sin_h)
            cs, ss = dot(by_sin, cos_h), dot(by_sin, sin_h)
            plus, minus = spectrum_pointers(
                spectrum_ptr, first_v, first_plane, planes, T, BLOCK, PLANES
            )
            tl.store(plus, interleave(cc - ss, sc + cs, grow), mask=first_plane < planes)
            tl.store(minus, interleave(cc + ss, sc - cs, grow), mask=first_plane < planes)


@triton.jit
def separate(block: tl.tensor, shrink: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[v * u, PLANES, 2] -> two [PLANES * v, u] blocks."""
    block = (block * shrink[None, :, None]).permute(1, 0, 2)
    return tl.split(block.reshape(shrink.shape[0] * T // 2, T // 2, 2))


@triton.jit(do_not_specialize=["first_tile", "planes"])
def inverse_kernel(
    spectrum_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    waves_ptr: tl.tensor, flag_ptr: tl.tensor,
    strides: tl.tuple, P: tl.tensor, Q: tl.tensor, K: tl.constexpr,
    tiles: tl.tuple, first_tile: tl.tensor, planes: tl.tensor,
    KEPT: tl.constexpr,  # the rows and columns of outputs that one tile gives
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
    T: tl.constexpr, PLANES: tl.constexpr, BLOCK: tl.constexpr, ROUNDS: tl.constexpr, ST: tl.constexpr
) -> None:  # fmt: skip
    ROWS: tl.constexpr = KEPT[0]
    f, column = tl.arange(0, T // 2)[:, None], tl.arange(0, COLUMNS)
    cos_w, sin_w = load_waves(waves_ptr, column[None, :] * STRIDE[1], f, T)

    for round in tl.range(ROUNDS, num_stages=ST):
        first_plane = (round * tl.num_programs(0) + tl.program_id(0)) * PLANES
        plus, minus = spectrum_pointers(spectrum_ptr, 0, first_plane, planes, T, T // 2, PLANES)
        plus = tl.load(plus, mask=first_plane < planes).reshape(T * T // 4, PLANES, 2)
        minus = tl.load(minus, mask=first_plane < planes).reshape(T * T // 4, PLANES, 2)
        peak = tl.max(tl.max(tl.maximum(magnitude(plus), magnitude(minus)), 2), 0)
        spoilt = (peak >= 0x7F800000) & (first_plane + tl.arange(0, PLANES) < planes)
        tl.store(flag_ptr + 0 * peak, 1, mask=spoilt)
        shrink, grow = scales(peak)
        re_sum, im_sum = separate(minus + plus, shrink, T)
        re_difference, im_difference = separate(minus - plus, shrink, T)
        cc, sc = halves(re_sum), halves(im_sum)
        ss, cs = halves(re_difference), halves(-im_difference)

        plane = first_plane + tl.arange(0, PLANES)[:, None, None]
        tile, k = first_tile + plane // K, plane % K
        n, i, j = tile // tiles[1] // tiles[0], tile // tiles[1] % tiles[0], tile % tiles[1]
        top, left = i * KEPT[0], j * KEPT[1]
        corner = y_ptr + (
            n.to(tl.int64) * strides[0]
            + k.to(tl.int64) * strides[1]
            + top.to(tl.int64) * strides[2]
            + left.to(tl.int64) * strides[3]
        )
        rows = tl.where(plane < planes, tl.minimum(P - top, KEPT[0]), 0)
        columns = tl.minimum(Q - left, KEPT[1])

        for first_row in tl.static_range(0, ROWS, BLOCK):
            row = first_row + tl.arange(0, BLOCK)
            cos_h, sin_h = load_waves(waves_ptr, row[None, :] * STRIDE[0], f, T)
            by_cos = turn(dot_sum(cc, cos_h, sc, sin_h), PLANES)
            by_sin = turn(dot_sum(cs, cos_h, ss, sin_h), PLANES)
            y = dot_sum(by_cos, cos_w, by_sin, sin_w).reshape(PLANES, BLOCK, COLUMNS)
            y = y * (2 / T**2) * grow[:, None, None]
            if bias_ptr is not None:
                y += tl.load(bias_ptr + k)
            pointers = corner + (
                row[None, :, None].to(tl.int64) * strides[2]
                + column[None, None, :].to(tl.int64) * strides[3]
            )
            tl.store(
                pointers, y, mask=(row[None, :, None] < rows) & (column[None, None, :] < columns)
            )
