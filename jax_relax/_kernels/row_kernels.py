"""Sparsemax and entmax-1.5 of each row, and their backward pass.

`SQUARE` is 1 for entmax-1.5 and 0 for sparsemax. Each `*_AT` is an array's layout, as given by
`rows.layout`.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
MAX_PASSES = tl.constexpr(64)


@triton.jit
def density(margin: tl.tensor, SQUARE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Weights and their slopes, for margins in units of the depth at which a weight reaches 1."""
    above = tl.maximum(margin, 0.0)
    if SQUARE:
        weights, slopes = above * above, above
    else:
        weights, slopes = above, tl.where(margin > 0, 1.0, 0.0)
    return weights, slopes


@triton.jit
def newton(total: tl.tensor, slope: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """The threshold's next step; zero for a row that has converged or is empty."""
    step = (total - tl.sqrt(total) if SQUARE else total - 1) / slope
    return tl.where((tl.abs(total - 1) > 1e-6) & (slope > 0), step, 0.0)


@triton.jit
def _moved(coarse: tl.tensor, fine: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds to a threshold that is held in two floats."""
    fine += step
    shifted = coarse + fine
    return shifted, fine - (shifted - coarse)


@triton.jit
def _tied_if_infinite(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    return tl.where(largest[:, None] == INF, tl.where(x == INF, 0.0, -INF), x)


@triton.jit
def _solve(
    x: tl.tensor, largest: tl.tensor, depth: tl.tensor, SQUARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The threshold of each row of a tile, as `coarse + fine`, and the total weight there."""
    coarse = tl.where(tl.abs(largest) < INF, largest, 0.0)
    fine, total, step = tl.zeros_like(coarse), tl.zeros_like(coarse), tl.zeros_like(coarse) - 1
    inverse, passes = (1 / depth)[:, None], 0
    while (tl.max(tl.abs(step)) > 0) & (passes < MAX_PASSES):
        coarse, fine = _moved(coarse, fine, step * depth)
        weights, slopes = density(((x - coarse[:, None]) - fine[:, None]) * inverse, SQUARE)
        total = tl.sum(weights, 1)
        step = newton(total, tl.sum(slopes, 1), SQUARE)
        passes += 1
    return coarse, fine, total


@triton.jit
def _own_rows(BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)


@triton.jit
def _row_starts(rows: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    starts = tl.zeros_like(rows)
    for i in tl.static_range(1, len(AT)):
        index = rows // AT[i][0]
        if AT[i][1]:
            index %= AT[i][1]
        starts += index * AT[i][2]
    return starts


@triton.jit
def _offsets(rows: tl.tensor, columns: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    return _row_starts(rows, AT)[:, None] + columns.to(tl.int64) * AT[0]


@triton.jit
def _load_masked(
    logits: tl.tensor,
    keep: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    AT: tl.constexpr,
    KEEP_AT: tl.constexpr,
) -> tl.tensor:
    x = tl.load(logits + _offsets(rows, columns, AT), inside, other=-INF).to(tl.float32)
    if KEEP_AT is not None:
        x = tl.where(tl.load(keep + _offsets(rows, columns, KEEP_AT), inside, other=0), x, -INF)
    return x


@triton.jit
def _is_invalid(x: tl.tensor, depth: tl.tensor) -> tl.tensor:
    return (tl.max(tl.where(x == x, 0, 1), 1) > 0) | ~((depth > 0) & (depth < INF))


@triton.jit
def _store_weights(
    out: tl.tensor, weights: tl.tensor, is_marked: tl.tensor, inside: tl.tensor
) -> None:
    """A marked entry is the NaN that has every bit set.

    That tells the backward pass which entries of a NaN row are masked, without the mask.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    bits = weights.to(dtype).to(tl.int32 if dtype == tl.float32 else tl.int16, bitcast=True)
    tl.store(out, tl.where(is_marked, -1, bits).to(dtype, bitcast=True), inside)


@triton.jit
def short_rows(
    logits: tl.tensor,
    keep: tl.tensor,
    temperature: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SQUARE: tl.constexpr,
    AT: tl.constexpr,
    KEEP_AT: tl.constexpr,
    TEMPERATURE_AT: tl.constexpr,
) -> None:
    """Each row stays in registers: one read, and one write."""
    rows, columns = _own_rows(BLOCK_ROWS), tl.arange(0, BLOCK_N)[None, :]
    inside = (rows[:, None] < ROWS) & (columns < N)
    given = _load_masked(logits, keep, rows, columns, inside, AT, KEEP_AT)
    depth = tl.load(temperature + _row_starts(rows, TEMPERATURE_AT), rows < ROWS, other=1.0)
    depth *= 1 + SQUARE
    invalid, largest = _is_invalid(given, depth), tl.max(given, 1)
    x = _tied_if_infinite(given, tl.where(invalid, 0.0, largest))
    coarse, fine, total = _solve(x, largest, depth, SQUARE)
    weights, _ = density(((x - coarse[:, None]) - fine[:, None]) * (1 / depth)[:, None], SQUARE)
    weights *= tl.where(invalid, float("nan"), tl.where(total > 0, 1 / total, 0.0))[:, None]
    _store_weights(
        out + _offsets(rows, columns, AT), weights, invalid[:, None] & (x == -INF), inside
    )


@triton.jit
def long_rows(
    logits: tl.tensor,
    keep: tl.tensor,
    temperature: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SQUARE: tl.constexpr,
    AT: tl.constexpr,
    KEEP_AT: tl.constexpr,
    TEMPERATURE_AT: tl.constexpr,
) -> None:
    """Solves on the maxima of strided groups, then streams the row until that is confirmed."""
    rows, block = _own_rows(1), tl.arange(0, BLOCK_N)[None, :]
    depth = tl.load(temperature + _row_starts(rows, TEMPERATURE_AT)) * (1 + SQUARE)
    maxima = tl.full((1, BLOCK_N), -INF, tl.float32)
    for start in range(0, N, BLOCK_N):
        x = _load_masked(logits, keep, rows, start + block, start + block < N, AT, KEEP_AT)
        maxima = tl.maximum(maxima, x, propagate_nan=tl.PropagateNan.ALL)
    invalid, largest = _is_invalid(maxima, depth)[:, None], tl.max(maxima, 1)
    coarse, fine, _ = _solve(_tied_if_infinite(maxima, largest), largest, depth, SQUARE)
    step, passes = tl.zeros_like(coarse), 0
    while (passes == 0) | ((tl.max(tl.abs(step)) > 0) & (passes < MAX_PASSES)):
        coarse, fine = _moved(coarse, fine, step * depth)
        totals, slopes = tl.zeros_like(maxima), tl.zeros_like(maxima)
        for start in range(0, N, BLOCK_N):
            columns = start + block
            x = _load_masked(logits, keep, rows, columns, columns < N, AT, KEEP_AT)
            margin = (_tied_if_infinite(x, largest) - coarse[:, None]) - fine[:, None]
            weights, slope = density(margin * (1 / depth)[:, None], SQUARE)
            totals, slopes = totals + weights, slopes + slope
            weights, is_marked = tl.where(invalid, float("nan"), weights), invalid & (x == -INF)
            _store_weights(out + _offsets(rows, columns, AT), weights, is_marked, columns < N)
        step = newton(tl.sum(totals, 1), tl.sum(slopes, 1), SQUARE)
        passes += 1


@triton.jit
def _load_support(
    weights: tl.tensor, cotangent: tl.tensor, at: tl.tensor, inside: tl.tensor, SQUARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights, their slopes, and the cotangent; all zero outside the support."""
    p = tl.load(weights + at, inside, other=0.0)
    is_marked = p.to(tl.int32 if p.dtype == tl.float32 else tl.int16, bitcast=True) == -1
    p = tl.where(is_marked, 0.0, p.to(tl.float32))
    vector = tl.where(p == 0, 0.0, tl.load(cotangent + at, inside, other=0.0).to(tl.float32))
    return p, tl.sqrt(p) if SQUARE else tl.where(p > 0, 1.0, p), vector


@triton.jit
def _pulled(
    p: tl.tensor,
    slope: tl.tensor,
    vector: tl.tensor,
    mean: tl.tensor,
    inverse: tl.tensor,
    SQUARE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cotangent of the logits, and each one's share in that of the temperature.

    On the support the scores are `p` or `2 * sqrt(p)`, up to a shift that cancels.
    """
    d_logits = tl.where(slope == 0, 0.0, slope * (vector - mean[:, None]) * inverse[:, None])
    return d_logits, -d_logits * (2 * slope if SQUARE else p)


@triton.jit
def short_pullback(
    weights: tl.tensor,
    cotangent: tl.tensor,
    temperature: tl.tensor,
    out: tl.tensor,
    d_temperature: tl.tensor,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SQUARE: tl.constexpr,
    AT: tl.constexpr,
    TEMPERATURE_AT: tl.constexpr,
    LEARNABLE: tl.constexpr,
) -> None:
    """The cotangent less its slope-weighted mean, times the slopes."""
    rows, columns = _own_rows(BLOCK_ROWS), tl.arange(0, BLOCK_N)[None, :]
    at, inside = _offsets(rows, columns, AT), (rows[:, None] < ROWS) & (columns < N)
    p, slope, vector = _load_support(weights, cotangent, at, inside, SQUARE)
    mean = tl.sum(slope * vector, 1) / tl.maximum(tl.sum(slope, 1), 1e-30)
    inverse = 1 / tl.load(temperature + _row_starts(rows, TEMPERATURE_AT), rows < ROWS, other=1.0)
    d_logits, shares = _pulled(p, slope, vector, mean, inverse, SQUARE)
    tl.store(out + at, d_logits, inside)
    if LEARNABLE:
        tl.store(d_temperature + rows, tl.sum(shares, 1), rows < ROWS)


@triton.jit
def long_pullback(
    weights: tl.tensor,
    cotangent: tl.tensor,
    temperature: tl.tensor,
    out: tl.tensor,
    d_temperature: tl.tensor,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SQUARE: tl.constexpr,
    AT: tl.constexpr,
    TEMPERATURE_AT: tl.constexpr,
    LEARNABLE: tl.constexpr,
) -> None:
    """The same in two sweeps. The second runs backwards, to start with what is still in cache."""
    rows, block = _own_rows(1), tl.arange(0, BLOCK_N)[None, :]
    slopes, moments = tl.zeros((1, BLOCK_N), tl.float32), tl.zeros((1, BLOCK_N), tl.float32)
    for start in range(0, N, BLOCK_N):
        at, inside = _offsets(rows, start + block, AT), start + block < N
        p, slope, vector = _load_support(weights, cotangent, at, inside, SQUARE)
        slopes, moments = slopes + slope, moments + slope * vector
    mean = tl.sum(moments, 1) / tl.maximum(tl.sum(slopes, 1), 1e-30)
    inverse = 1 / tl.load(temperature + _row_starts(rows, TEMPERATURE_AT))
    total = tl.zeros_like(slopes)
    for done in range(0, N, BLOCK_N):
        columns = (N - 1) // BLOCK_N * BLOCK_N - done + block
        at, inside = _offsets(rows, columns, AT), columns < N
        p, slope, vector = _load_support(weights, cotangent, at, inside, SQUARE)
        d_logits, shares = _pulled(p, slope, vector, mean, inverse, SQUARE)
        tl.store(out + at, d_logits, inside)
        total += shares
    if LEARNABLE:
        tl.store(d_temperature + rows, tl.sum(total, 1))
