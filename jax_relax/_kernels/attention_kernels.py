"""Entmax-1.5 and sparsemax attention that never stores the scores.

Arrays are finite, and `[batch, length, heads, D]` with a length that `BLOCK` divides. Keys at or
past `Lengths[batch]` are masked. A weight is `density((q.k - peak) * factor - tau)`, and `State`
holds each query's `tau`, `peak` and `factor`. Given a constant `SCALE`, that is the factor, the
peak is taken for 0, and the compiler folds both away.

So `find_threshold` adds the peak into tau, but for the rare query whose threshold one float cannot
hold. The other kernels then run a second time, with no `SCALE`, to `REDO` the blocks of such
queries. A branch in the first run would cost it registers.
"""

import triton
import triton.language as tl

from jax_relax._kernels.row_kernels import INF, density, newton

BLOCK = tl.constexpr(64)
# One more Newton step follows the pass that measures this excess, and leaves errors near 1e-4.
TOLERANCE = tl.constexpr(0.02)
MAX_PASSES = tl.constexpr(32)
# The rounding of tau counts once for each unit of slope. Up to this product it costs 1e-4.
FOLDABLE = tl.constexpr(2048.0)
PEAKS_PER_LOAD = tl.constexpr(2048)


@triton.jit
def _own_block(T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's head, counted through the batch, and the first of its positions."""
    return tl.program_id(0) // (T // BLOCK), tl.program_id(0) % (T // BLOCK) * BLOCK


@triton.jit
def _tile(
    array: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    T: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Pointers to a block of positions, in an array whose heads each serve `GROUP` of ours."""
    position = (head // H).to(tl.int64) * T + start
    base = array + (position * (H // GROUP) + head % H // GROUP) * D
    return base + tl.arange(0, BLOCK)[:, None] * (H // GROUP * D) + tl.arange(0, D)[None, :]


@triton.jit
def _per_query(array: tl.tensor, row: tl.tensor, start: tl.tensor, TQ: tl.constexpr) -> tl.tensor:
    return array + row.to(tl.int64) * TQ + start + tl.arange(0, BLOCK)


@triton.jit
def _load_state(
    State: tl.tensor, head: tl.tensor, start: tl.tensor, TQ: tl.constexpr, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    tau = tl.load(_per_query(State, 3 * head, start, TQ))
    if SCALE is None:
        peak = tl.load(_per_query(State, 3 * head + 1, start, TQ))
        factor = tl.load(_per_query(State, 3 * head + 2, start, TQ))
    else:
        peak, factor = tl.zeros_like(tau), tl.full((BLOCK,), SCALE, tl.float32)
    return tau, peak, factor


@triton.jit
def _folded(
    tau: tl.tensor, peak: tl.tensor, slope: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same threshold with a peak of 0, for the queries that can afford it."""
    if SCALE is not None:
        fits = tl.abs(peak * SCALE) * tl.maximum(slope, 1.0) <= FOLDABLE
        tau, peak = tl.where(fits, tau + peak * SCALE, tau), tl.where(fits, 0.0, peak)
    return tau, peak


@triton.jit
def _all_folded(peak: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(peak)) == 0


@triton.jit
def _head_is_folded(State: tl.tensor, head: tl.tensor, TQ: tl.constexpr) -> tl.tensor:
    peaks = State + (3 * head + 1).to(tl.int64) * TQ
    largest = tl.zeros((PEAKS_PER_LOAD,), tl.float32)
    for start in range(0, TQ, PEAKS_PER_LOAD):
        queries = start + tl.arange(0, PEAKS_PER_LOAD)
        largest = tl.maximum(largest, tl.abs(tl.load(peaks + queries, queries < TQ, 0.0)))
    return _all_folded(largest)


@triton.jit
def _margins(
    s: tl.tensor, tau: tl.tensor, peak: tl.tensor, factor: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """`KEYS` is the axis along which the products `s` have their keys."""
    s = (s - tl.expand_dims(peak, KEYS)) * tl.expand_dims(factor, KEYS)
    return s - tl.expand_dims(tau, KEYS)


@triton.jit
def _extent(
    Lengths: tl.tensor, TQ: tl.constexpr, H: tl.constexpr, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The head, its first query, and the ends of the keys that all and that any of them see."""
    head, first = _own_block(TQ)
    first = TQ - BLOCK - first  # The last queries have the most work, so they start first.
    end = tl.load(Lengths + head // H)
    clear = end // BLOCK * BLOCK
    if CAUSAL:
        clear, end = tl.minimum(clear, first), tl.minimum(end, first + BLOCK)
    return head, first, clear, end


@triton.jit
def _products(
    q: tl.tensor,
    k: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    EDGE: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    s = tl.dot(q, tl.trans(k))
    if EDGE:
        keys = (start + tl.arange(0, BLOCK))[None, :]
        s = tl.where(keys < end, s, -INF)
        if CAUSAL:
            s = tl.where(keys <= (first + tl.arange(0, BLOCK))[:, None], s, -INF)
    return s


@triton.jit
def find_threshold(
    Q: tl.tensor,
    K: tl.tensor,
    Lengths: tl.tensor,
    Factor: tl.tensor,
    State: tl.tensor,
    TQ: tl.constexpr,
    TK: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    SQUARE: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """One pass keeps the maxima of strided groups, whose root bounds tau. The rest refine it.

    A query whose factor is not positive and finite gets an infinite tau, and then NaN.
    """
    head, first, clear, end = _extent(Lengths, TQ, H, CAUSAL)
    q = tl.load(_tile(Q, head, first, TQ, H, D, 1))
    maxima = tl.full((BLOCK, BLOCK), -INF, tl.float32)
    for edge in tl.static_range(2):
        for start in range(clear if edge else 0, end if edge else clear, BLOCK):
            k = tl.load(_tile(K, head, start, TK, H, D, GROUP))
            maxima = tl.maximum(maxima, _products(q, k, first, start, end, edge, CAUSAL))
    factor = tl.load(_per_query(Factor, head, first, TQ))
    valid = (factor > 0) & (factor < INF)
    factor = tl.where(valid, factor, 1.0) if SCALE is None else tl.full((BLOCK,), SCALE, tl.float32)
    peak = tl.where(end > 0, tl.max(maxima, 1), 0.0)
    maxima = (maxima - peak[:, None]) * factor[:, None]
    tau, slope = tl.zeros_like(peak) - 1, tl.zeros_like(peak)
    for _ in range(5):
        weights, slopes = density(maxima - tau[:, None], SQUARE)
        slope = tl.sum(slopes, 1)
        tau += newton(tl.sum(weights, 1), slope, SQUARE)
    excess, passes = 1.0, 0
    while (excess > TOLERANCE) & (passes < MAX_PASSES):
        level, kept = _folded(tau, peak, slope, SCALE)
        total, slope = tl.zeros_like(tau), tl.zeros_like(tau)
        # The loops are for clear blocks, for the edge, and in place of both if a peak is kept.
        folded_end = end if SCALE is None else tl.where(_all_folded(kept), end, 0)
        bounds = 0, tl.minimum(clear, folded_end), folded_end, end
        for loop in tl.static_range(2 if SCALE is None else 3):
            origin = kept if SCALE is None or loop == 2 else tl.zeros_like(kept)
            for start in range(bounds[loop], bounds[loop + 1], BLOCK):
                k = tl.load(_tile(K, head, start, TK, H, D, GROUP))
                s = _products(q, k, first, start, end, loop > 0, CAUSAL)
                weights, slopes = density(_margins(s, level, origin, factor, 1), SQUARE)
                total, slope = total + tl.sum(weights, 1), slope + tl.sum(slopes, 1)
        tau += newton(total, slope, SQUARE)
        excess, passes = tl.max(total) - 1, passes + 1
    tau, peak = _folded(tau, peak, slope, SCALE)
    tl.store(_per_query(State, 3 * head, first, TQ), tl.where(valid, tau, INF))
    tl.store(_per_query(State, 3 * head + 1, first, TQ), peak)
    tl.store(_per_query(State, 3 * head + 2, first, TQ), factor)


@triton.jit
def attend(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Lengths: tl.tensor,
    State: tl.tensor,
    Out: tl.tensor,
    Mean: tl.tensor,
    TQ: tl.constexpr,
    TK: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    SQUARE: tl.constexpr,
    CAUSAL: tl.constexpr,
    REDO: tl.constexpr,
) -> None:
    """The result, and the slope-weighted mean of the values, which the backward pass needs."""
    head, first, clear, end = _extent(Lengths, TQ, H, CAUSAL)
    if REDO and _all_folded(tl.load(_per_query(State, 3 * head + 1, first, TQ))):
        return
    q = tl.load(_tile(Q, head, first, TQ, H, D, 1))
    tau, peak, factor = _load_state(State, head, first, TQ, SCALE)
    out, mean = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    total, slope = tl.zeros_like(tau), tl.zeros_like(tau)
    for edge in tl.static_range(2):
        for start in range(clear if edge else 0, end if edge else clear, BLOCK):
            k = tl.load(_tile(K, head, start, TK, H, D, GROUP))
            s = _products(q, k, first, start, end, edge, CAUSAL)
            v = tl.load(_tile(V, head, start, TK, H, D, GROUP))
            weights, slopes = density(_margins(s, tau, peak, factor, 1), SQUARE)
            total, slope = total + tl.sum(weights, 1), slope + tl.sum(slopes, 1)
            out, mean = tl.dot(weights.to(v.dtype), v, out), tl.dot(slopes.to(v.dtype), v, mean)
    # An infinite tau leaves no weight, and nor does a product that overflows.
    is_sound = ((total > 0.5) & (total < 2)) | ((end == 0) & (tau < INF))
    total = tl.where(is_sound, tl.maximum(total, 1e-30), float("nan"))
    slope = tl.where(is_sound, tl.maximum(slope, 1e-30), float("nan"))
    tl.store(_tile(Out, head, first, TQ, H, D, 1), out / total[:, None])
    tl.store(_tile(Mean, head, first, TQ, H, D, 1), mean / slope[:, None])


@triton.jit
def query_gradient(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Lengths: tl.tensor,
    State: tl.tensor,
    Delta: tl.tensor,
    G: tl.tensor,
    DQ: tl.tensor,
    TQ: tl.constexpr,
    TK: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    SQUARE: tl.constexpr,
    CAUSAL: tl.constexpr,
    REDO: tl.constexpr,
) -> None:
    """`G` is the result's cotangent, and `Delta` each query's product of it with the mean."""
    head, first, clear, end = _extent(Lengths, TQ, H, CAUSAL)
    if REDO and _all_folded(tl.load(_per_query(State, 3 * head + 1, first, TQ))):
        return
    q = tl.load(_tile(Q, head, first, TQ, H, D, 1))
    g = tl.load(_tile(G, head, first, TQ, H, D, 1))
    tau, peak, factor = _load_state(State, head, first, TQ, SCALE)
    delta = tl.load(_per_query(Delta, head, first, TQ))
    dq = tl.zeros((BLOCK, D), tl.float32)
    for edge in tl.static_range(2):
        for start in range(clear if edge else 0, end if edge else clear, BLOCK):
            k = tl.load(_tile(K, head, start, TK, H, D, GROUP))
            v = tl.load(_tile(V, head, start, TK, H, D, GROUP))
            s = _products(q, k, first, start, end, edge, CAUSAL)
            _, slopes = density(_margins(s, tau, peak, factor, 1), SQUARE)
            dq = tl.dot((slopes * (tl.dot(g, tl.trans(v)) - delta[:, None])).to(k.dtype), k, dq)
    tl.store(_tile(DQ, head, first, TQ, H, D, 1), dq * (factor * (1 + SQUARE))[:, None])


@triton.jit
def key_gradients(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Lengths: tl.tensor,
    State: tl.tensor,
    Delta: tl.tensor,
    G: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    TQ: tl.constexpr,
    TK: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    SQUARE: tl.constexpr,
    CAUSAL: tl.constexpr,
    REDO: tl.constexpr,
) -> None:
    """One block of keys against every query of one head. The caller sums the heads of a group."""
    head, first = _own_block(TK)
    if REDO and _head_is_folded(State, head, TQ):
        return
    keys = (first + tl.arange(0, BLOCK))[:, None]
    k = tl.load(_tile(K, head, first, TK, H, D, GROUP))
    v = tl.load(_tile(V, head, first, TK, H, D, GROUP))
    dk, dv = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    clear = tl.minimum(first + BLOCK, TQ) if CAUSAL else 0
    for edge in tl.static_range(1 + CAUSAL):
        for start in range(first if edge else clear, clear if edge else TQ, BLOCK):
            q = tl.load(_tile(Q, head, start, TQ, H, D, 1))
            g = tl.load(_tile(G, head, start, TQ, H, D, 1))
            s = tl.dot(k, tl.trans(q))
            if edge:
                s = tl.where(keys <= (start + tl.arange(0, BLOCK))[None, :], s, -INF)
            tau, peak, factor = _load_state(State, head, start, TQ, SCALE)
            weights, slopes = density(_margins(s, tau, peak, factor, 0), SQUARE)
            delta = tl.load(_per_query(Delta, head, start, TQ))
            ds = slopes * (tl.dot(v, tl.trans(g)) - delta[None, :])
            if SCALE is None:
                ds *= factor[None, :]
            dv, dk = tl.dot(weights.to(g.dtype), g, dv), tl.dot(ds.to(q.dtype), q, dk)
    dk *= (1 + SQUARE) * (1.0 if SCALE is None else SCALE)
    kept = keys < tl.load(Lengths + head // H)
    tl.store(_tile(DK, head, first, TK, H, D, 1), tl.where(kept, dk, 0.0))
    tl.store(_tile(DV, head, first, TK, H, D, 1), tl.where(kept, dv, 0.0))
