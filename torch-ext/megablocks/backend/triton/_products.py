"""The kernels of the grouped GEMMs, with one program for each tile of the result.

Three multiply rows by weights. They share a main loop, and differ in what they do with its float32 tile. The fourth
sums over a group's rows. _operands.py loads for all of them.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ._activation import activate
from ._operands import load_group, load_rows, load_weights, weight_scales
from ._schedule import banded, row_tile
from ._tiles import expert_matrix, source_rows, tile, whole_vectors


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=PLAN.precision, out_dtype=PLAN.wide)


@triton.jit
def _rows(gather: tl.tensor, start: tl.tensor, end: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """A tile's rows, and the same as `load_rows` takes them."""
    m = start + tl.arange(0, PLAN.rows)
    return m, (start, source_rows(gather, m, end), m < end)


@triton.jit
def _scales(
    weights: tl.tuple, expert: tl.tensor, first: tl.tensor, columns: tl.tuple, FORM: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    scales = ()  # type: tl.tuple
    for i in tl.static_range(len(columns)):
        scales += (weight_scales(weights[i], expert, (first, columns[i]), PLAN.columns // len(columns), FORM, PLAN),)
    return scales


@triton.jit
def _accumulate(
    totals: tl.tuple,
    x: tl.tuple,
    rows: tl.tuple,
    PART: tl.constexpr,
    weights: tl.tuple,
    expert: tl.tensor,
    columns: tl.tuple,
    ends: tl.tuple,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """The main loop. Each of the one or two `totals` has its weight and its first column there. `ends` is (in, out)."""
    COLUMNS: tl.constexpr = PLAN.columns // len(totals)
    scales = _scales(weights, expert, 0, columns, FORM, PLAN)
    for first in range(0, ends[0], PLAN.step):
        a = load_rows(x, rows, PART, first, ends[0], PLAN)
        # Read a step ahead, since Triton does not pipeline loads as narrow as these.
        next_scales = _scales(weights, expert, first + PLAN.step, columns, FORM, PLAN)
        sums = ()  # type: tl.tuple
        for i in tl.static_range(len(totals)):
            b = load_weights(weights[i], scales[i], expert, (first, columns[i]), ends, COLUMNS, FORM, PLAN)
            sums += (_dot(a, b, totals[i], PLAN),)
        totals, scales = sums, next_scales
    return totals


@triton.jit
def _begin(
    extra: tl.tuple, rows: tl.tuple, expert: tl.tensor, columns: tl.tuple, outer: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """A total for each first column in `columns`: zeros, or an adapter's product."""
    totals = ()  # type: tl.tuple
    for _ in tl.static_range(len(columns)):
        totals += (tl.zeros([PLAN.rows, PLAN.columns // len(columns)], PLAN.wide),)
    if extra is not None:
        thin, weight, rank = extra[:3], extra[3:7], extra[7]
        in_order, ends = (
            (rows[0], rows[0] + tl.arange(0, PLAN.rows), rows[2]),
            (whole_vectors(rank, PLAN.vector), outer),
        )
        totals = _accumulate(totals, thin, in_order, 0, (weight, weight), expert, columns, ends, "STRIDED", PLAN)
    return totals


@triton.jit
def _biased(total: tl.tensor, bias: tl.tuple, expert: tl.tensor, n: tl.tensor, end: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += tl.load(tile(bias, expert[None], n, 1), (n < end)[None, :], other=0).to(total.dtype)
    return total


@triton.jit
def _load(matrix: tl.tuple, m: tl.tensor, n: tl.tensor, ends: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    inside = (m < ends[0])[:, None] & (n < ends[1])[None, :]
    return tl.load(tile(matrix, m, n, PLAN.vector), inside, other=0).to(PLAN.wide)


@triton.jit
def _store(matrix: tl.tuple, m: tl.tensor, n: tl.tensor, ends: tl.tuple, values: tl.tensor, PLAN: tl.constexpr) -> None:
    if matrix is not None:
        tl.store(tile(matrix, m, n, PLAN.vector), values, (m < ends[0])[:, None] & (n < ends[1])[None, :])


@triton.jit
def _pieces(total: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`total`'s columns in COUNT runs. No value leaves its thread."""
    if COUNT == 1:
        pieces = (total,)
    else:
        left, right = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
        pieces = _pieces(left, COUNT // 2) + _pieces(right, COUNT // 2)
    return pieces


@triton.jit(do_not_specialize=["experts", "inner", "outer"], do_not_specialize_on_alignment=["offsets"])
def matmul_kernel(
    x: tl.tuple,
    gather: tl.tensor,
    weight: tl.tuple,
    second_weight: tl.tuple,
    extra: tl.tuple,
    bias: tl.tuple,
    row_weights: tl.tensor,
    offsets: tl.tensor,
    out: tl.tuple,
    experts: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    inner, outer = whole_vectors(inner, PLAN.vector), whole_vectors(outer, PLAN.vector)
    expert, start, end, column_tile = row_tile(offsets, experts, tl.cdiv(outer, PLAN.columns), PLAN.rows)
    if start >= end:
        return
    m, rows = _rows(gather, start, end, PLAN)
    column = column_tile * PLAN.columns

    totals = _begin(extra, rows, expert, (column,), outer, PLAN)
    totals = _accumulate(totals, x, rows, 0, (weight,), expert, (column,), (inner, outer), FORM, PLAN)
    if second_weight is not None:
        totals = _accumulate(totals, x, rows, 1, (second_weight,), expert, (column,), (inner, outer), FORM, PLAN)

    n = column + tl.arange(0, PLAN.columns)
    total = _biased(totals[0], bias, expert, n, outer)
    if row_weights is not None:
        total *= tl.load(row_weights + m, m < end)[:, None]
    _store(out, m, n, (end, outer), total, PLAN)


@triton.jit(do_not_specialize=["experts", "inner", "features", "up_start"], do_not_specialize_on_alignment=["offsets"])
def activated_kernel(
    x: tl.tuple,
    gather: tl.tensor,
    weight: tl.tuple,
    up_weight: tl.tuple,
    extra: tl.tuple,
    bias: tl.tuple,
    offsets: tl.tensor,
    preact: tl.tuple,
    activated: tl.tuple,
    experts: tl.tensor,
    inner: tl.tensor,
    features: tl.tensor,
    up_start: tl.tensor,
    FUNCTION: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A concatenated gate's up columns are those of `up_weight` from `up_start`, and have a tile of their own."""
    FEATURES: tl.constexpr = PLAN.columns if GATE == "NONE" else PLAN.columns // 2
    inner, features = whole_vectors(inner, PLAN.vector), whole_vectors(features, PLAN.vector)
    expert, start, end, column_tile = row_tile(offsets, experts, tl.cdiv(features, FEATURES), PLAN.rows)
    if start >= end:
        return
    m, rows = _rows(gather, start, end, PLAN)
    feature = column_tile * FEATURES
    f = feature + tl.arange(0, FEATURES)

    if GATE == "CONCATENATED":
        up_start = whole_vectors(up_start, PLAN.vector)
        columns, ends = (feature, up_start + feature), (inner, up_start + features)
        totals = _begin(extra, rows, expert, (feature, features + feature), 2 * features, PLAN)
        gate, up = _accumulate(totals, x, rows, 0, (weight, up_weight), expert, columns, ends, FORM, PLAN)
        gate = _biased(gate, bias, expert, f, features).to(PLAN.dtype)
        up = _biased(up, bias, expert, features + f, 2 * features).to(PLAN.dtype)
        _store(preact, m, f, (end, features), gate, PLAN)
        _store(preact, m, features + f, (end, 2 * features), up, PLAN)
    else:
        column, outer = column_tile * PLAN.columns, PLAN.columns // FEATURES * features
        totals = _begin(extra, rows, expert, (column,), outer, PLAN)
        total = _accumulate(totals, x, rows, 0, (weight,), expert, (column,), (inner, outer), FORM, PLAN)[0]
        n = column + tl.arange(0, PLAN.columns)
        total = _biased(total, bias, expert, n, outer).to(PLAN.dtype)
        _store(preact, m, n, (end, outer), total, PLAN)
        if GATE == "INTERLEAVED":
            gate, up = total.reshape(PLAN.rows, FEATURES, 2).split()
        else:
            gate, up = total, tl.full(total.shape, 1, PLAN.wide)
    value, _, _ = activate(gate.to(PLAN.wide), up.to(PLAN.wide), FUNCTION, ALPHA, LIMIT)
    _store(activated, m, f, (end, features), value, PLAN)


@triton.jit(do_not_specialize=["experts", "inner", "features"], do_not_specialize_on_alignment=["offsets"])
def activation_grad_kernel(
    grad: tl.tuple,
    gather: tl.tensor,
    weight: tl.tuple,
    extra: tl.tuple,
    preact: tl.tuple,
    row_weights: tl.tensor,
    offsets: tl.tensor,
    grad_preact: tl.tuple,
    weighted: tl.tuple,
    partials: tl.tensor,
    experts: tl.tensor,
    inner: tl.tensor,
    features: tl.tensor,
    FUNCTION: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The product is never rounded. `partials` has a column for each column tile."""
    PIECE: tl.constexpr = PLAN.columns // PLAN.pieces
    inner, features = whole_vectors(inner, PLAN.vector), whole_vectors(features, PLAN.vector)
    column_tiles = tl.cdiv(features, PLAN.columns)
    expert, start, end, column_tile = row_tile(offsets, experts, column_tiles, PLAN.rows)
    if start >= end:
        return
    m, rows = _rows(gather, start, end, PLAN)
    column = column_tile * PLAN.columns

    totals = _begin(extra, rows, expert, (column,), features, PLAN)
    total = _accumulate(totals, grad, rows, 0, (weight,), expert, (column,), (inner, features), FORM, PLAN)[0]

    scale = 1.0 if row_weights is None else tl.load(row_weights + m, m < end).to(PLAN.wide)[:, None]
    pieces, partial = _pieces(total, PLAN.pieces), tl.zeros([PLAN.rows], PLAN.wide)
    half, whole = (end, features), (end, 2 * features)
    for i in tl.static_range(PLAN.pieces):
        f = column + i * PIECE + tl.arange(0, PIECE)
        pairs = 2 * (column + i * PIECE) + tl.arange(0, 2 * PIECE)
        if GATE == "INTERLEAVED":
            gate, up = _load(preact, m, pairs, whole, PLAN).reshape(PLAN.rows, PIECE, 2).split()
        elif GATE == "CONCATENATED":
            gate, up = _load(preact, m, f, half, PLAN), _load(preact, m, features + f, whole, PLAN)
        else:
            gate, up = _load(preact, m, f, half, PLAN), tl.full([PLAN.rows, PIECE], 1, PLAN.wide)
        value, gate_slope, up_slope = activate(gate, up, FUNCTION, ALPHA, LIMIT)
        partial += tl.sum(pieces[i] * value, 1)
        _store(weighted, m, f, half, scale * value, PLAN)

        grad_gate, grad_up = scale * pieces[i] * gate_slope, scale * pieces[i] * up_slope
        if GATE == "INTERLEAVED":
            _store(grad_preact, m, pairs, whole, tl.interleave(grad_gate, grad_up), PLAN)
        else:
            _store(grad_preact, m, f, half, grad_gate, PLAN)
        if GATE == "CONCATENATED":
            _store(grad_preact, m, features + f, whole, grad_up, PLAN)
    tl.store(partials + m.to(tl.int64) * column_tiles + column_tile, partial, m < end)


@triton.jit(do_not_specialize=["x_columns", "y_columns"], do_not_specialize_on_alignment=["offsets"])
def weight_grad_kernel(
    x: tl.tuple,
    gather: tl.tensor,
    y: tl.tuple,
    offsets: tl.tensor,
    out: tl.tuple,
    x_columns: tl.tensor,
    y_columns: tl.tensor,
    ADD: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    x_columns, y_columns = whole_vectors(x_columns, PLAN.vector), whole_vectors(y_columns, PLAN.vector)
    row_tiles, column_tiles = tl.cdiv(x_columns, PLAN.rows), tl.cdiv(y_columns, PLAN.columns)
    expert = tl.program_id(0) // (row_tiles * column_tiles)
    x_tile, y_tile = banded(tl.program_id(0) % (row_tiles * column_tiles), row_tiles, column_tiles)
    x_column, y_column = x_tile * PLAN.rows, y_tile * PLAN.columns
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    group, k = (start, end - start), start + tl.arange(0, PLAN.step)
    sources = source_rows(gather, k, end)

    total = tl.zeros([PLAN.rows, PLAN.columns], PLAN.wide)
    for first in range(0, end - start, PLAN.step):
        a = load_group(x, group, first, None if gather is None else sources, (x_column, x_columns), True, PLAN)
        b = load_group(y, group, first, None, (y_column, y_columns), False, PLAN)
        # Read a step ahead. Tiles that depend on a load of the same step would get half the pipeline's stages.
        sources = source_rows(gather, k + first + PLAN.step, end)
        total = _dot(a, b, total, PLAN)

    matrix, ends = expert_matrix(out, expert, PLAN.vector), (x_columns, y_columns)
    PIECES: tl.constexpr = 4 if ADD else 1  # a whole second tile would not fit the registers
    PIECE: tl.constexpr = PLAN.columns // PIECES
    m, pieces = x_column + tl.arange(0, PLAN.rows), _pieces(total, PIECES)
    for i in tl.static_range(PIECES):
        n, piece = y_column + i * PIECE + tl.arange(0, PIECE), pieces[i]
        if ADD:
            piece += _load(matrix, m, n, ends, PLAN)
        _store(matrix, m, n, ends, piece, PLAN)
