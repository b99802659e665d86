"""The rotary embedding, the KV cache and attention.

A QKV row is a token's Hq query heads, then its Hkv key heads, then its Hkv value heads, of D elements each.
A byte offset counts from a tensor's first element, in its contiguous order.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, sym_max, sym_min

from ..backend.yarn import Yarn
from ._arguments import (
    BFLOAT16,
    FLOAT32,
    MAX_SIZE,
    check_finite,
    check_operand,
    check_sizes,
    check_span,
    first_element,
)
from ._dense import check_linear, linear_flops
from ._operator import backend, writes
from ._views import apart, cache_view, heads_view, unshared

# Heads lie along a launch grid's second dimension, and parts of a head along its third.
MAX_HEADS = MAX_HEAD_DIM = 2**14


@writes("activations")
def f32_rope(
    activations: Tensor,
    rope_base: float,
    interpolation_scale: float,
    yarn_offset: float,
    yarn_scale: float,
    yarn_multiplier: float,
    num_tokens: int,
    num_q_heads: int,
    num_kv_heads: int,
    attn_head_dim: int,
    token_offset: int,
    threadgroup_size: int,
) -> Tensor:
    """Rotates the queries and keys in the first `num_tokens` QKV rows of `activations`, whatever its shape.

    Elements 2i and 2i + 1 of a head in row t are scaled by `yarn_multiplier` and turned by the angle
    `(token_offset + t) * rope_base ** (-2i / D) * (1 - r + r * interpolation_scale)`, where
    `r = clamp(i * yarn_scale + yarn_offset, 0, 1)`.
    """
    yarn = _check_yarn(rope_base, interpolation_scale, yarn_offset, yarn_scale, yarn_multiplier, attn_head_dim)
    check_sizes(0, num_tokens=num_tokens, token_offset=token_offset, threadgroup_size=threadgroup_size)
    check_sizes(0, MAX_HEADS, num_q_heads=num_q_heads, num_kv_heads=num_kv_heads)
    check_operand("activations", activations, FLOAT32)
    width = (num_q_heads + 2 * num_kv_heads) * attn_head_dim
    check_span("activations", activations, 0, num_tokens * width)
    if num_tokens and width:
        heads = heads_view(activations, 0, (num_tokens, num_q_heads + num_kv_heads, attn_head_dim), width)
        backend(heads).rope(heads, token_offset, yarn)
    return activations


@writes("output", "kv_cache", flops=linear_flops)
def f32_bf16w_matmul_qkv(
    input: Tensor,
    weight_bf16: Tensor,
    bias_bf16: Tensor,
    output: Tensor,
    kv_cache: Tensor,
    kv_cache_offset_bytes: int,
    num_tokens: int,
    num_cols: int,
    num_q_heads: int,
    num_kv_heads: int,
    attn_head_dim: int,
    token_offset: int,
    max_tokens: int,
    rope_base: float,
    interpolation_scale: float,
    yarn_offset: float,
    yarn_scale: float,
    yarn_multiplier: float,
    threadgroup_size: int,
) -> Tensor:
    """Forms the QKV rows `input @ weight_bf16 + bias_bf16`, rotates them as `f32_rope` does, and caches them.

    `output` has whole QKV rows, of which only the queries are written. From its offset on, `kv_cache` is
    [Hkv, max_tokens, 2, D]. Row t's key goes to `[:, token_offset + t, 0]`, and its value beside it.
    """
    yarn = _check_yarn(rope_base, interpolation_scale, yarn_offset, yarn_scale, yarn_multiplier, attn_head_dim)
    check_sizes(0, num_tokens=num_tokens, num_cols=num_cols, token_offset=token_offset, max_tokens=max_tokens)
    check_sizes(0, threadgroup_size=threadgroup_size)
    check_sizes(1, MAX_HEADS, num_q_heads=num_q_heads, num_kv_heads=num_kv_heads)
    if token_offset + num_tokens > max_tokens:
        raise RuntimeError(f"max_tokens: expected room for {token_offset} + {num_tokens} tokens, got {max_tokens}")
    width = (num_q_heads + 2 * num_kv_heads) * attn_head_dim
    check_linear(input, weight_bf16, bias_bf16, output, num_tokens, num_cols, width)
    check_operand("kv_cache", kv_cache, FLOAT32)
    start = first_element("kv_cache_offset_bytes", kv_cache_offset_bytes, kv_cache)
    head_stride = max_tokens * 2 * attn_head_dim
    check_span("kv_cache", kv_cache, start, num_kv_heads * head_stride)
    if num_tokens:
        queries = heads_view(output, 0, (num_tokens, num_q_heads, attn_head_dim), width)
        start += token_offset * 2 * attn_head_dim
        cache = cache_view(kv_cache, start, (num_kv_heads, num_tokens, 2, attn_head_dim), head_stride)
        operands = apart(input, queries, cache), weight_bf16, bias_bf16.contiguous()
        backend(output).project_qkv(*operands, queries, cache, token_offset, yarn)
    return output


def _attention_flops(*arguments: Any) -> int:
    """Two products for each position that a query sees."""
    window, _, queries, before, heads, _, head_dim = arguments[-7:]
    early = sym_min(sym_max(window - before, 0), queries)  # these queries see every position up to their own
    pairs = early * before + early * (early + 1) // 2 + (queries - early) * window
    return 4 * pairs * heads * head_dim


@writes("output", flops=_attention_flops)
def f32_sdpa(
    q: Tensor,
    q_offset_bytes: int,
    kv: Tensor,
    kv_offset_bytes: int,
    s_bf16: Tensor,
    s_offset_bytes: int,
    output: Tensor,
    output_offset_bytes: int,
    window: int,
    kv_stride: int,
    num_q_tokens: int,
    num_kv_tokens: int,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
) -> Tensor:
    """Causal attention with sinks. Logits are plain dot products, with no factor of `D ** -0.5`.

    From their offsets on, `q` has QKV rows, `s_bf16` has a sink logit for each query head, and `output` gets
    [num_q_tokens, Hq, D]. In `kv`, each KV head's [positions, 2, D] starts `kv_stride` elements after the last one's.

    `num_kv_tokens` counts the positions before the first query, and `kv` already holds the queries' own keys and
    values. A query sees the last `window` positions up to its own.
    """
    check_sizes(0, num_q_tokens=num_q_tokens, num_kv_tokens=num_kv_tokens)
    check_sizes(0, sys.maxsize, window=window, kv_stride=kv_stride)
    check_sizes(1, MAX_HEADS, num_q_heads=num_q_heads, num_kv_heads=num_kv_heads)
    check_sizes(1, MAX_HEAD_DIM, head_dim=head_dim)
    if num_q_heads % num_kv_heads:
        raise RuntimeError(f"num_q_heads: expected a multiple of the {num_kv_heads} KV heads, got {num_q_heads}")
    length = num_kv_tokens + num_q_tokens
    if max(length, num_q_tokens * num_q_heads) > MAX_SIZE:
        raise RuntimeError(
            f"num_q_tokens: expected at most {MAX_SIZE} queries and positions, got {num_q_tokens} tokens"
        )
    check_operand("q", q, FLOAT32)
    check_operand("kv", kv, FLOAT32)
    check_operand("s_bf16", s_bf16, BFLOAT16)
    check_operand("output", output, FLOAT32)
    q_start = first_element("q_offset_bytes", q_offset_bytes, q)
    kv_start = first_element("kv_offset_bytes", kv_offset_bytes, kv)
    s_start = first_element("s_offset_bytes", s_offset_bytes, s_bf16)
    output_start = first_element("output_offset_bytes", output_offset_bytes, output)
    if not num_q_tokens:
        return output
    query_width, width = num_q_heads * head_dim, (num_q_heads + 2 * num_kv_heads) * head_dim
    check_span("q", q, q_start, (num_q_tokens - 1) * width + query_width)
    check_span("kv", kv, kv_start, (num_kv_heads - 1) * kv_stride + length * 2 * head_dim)
    check_span("s_bf16", s_bf16, s_start, num_q_heads)
    check_span("output", output, output_start, num_q_tokens * query_width)

    # The views are compared for overlap, not the buffers: one buffer may hold all three at different offsets.
    shape = num_q_tokens, num_q_heads, head_dim
    results = heads_view(output, output_start, shape, query_width)
    queries = unshared(heads_view(q.contiguous(), q_start, shape, width), results)
    cache = unshared(cache_view(kv.contiguous(), kv_start, (num_kv_heads, length, 2, head_dim), kv_stride), results)
    sinks = s_bf16.contiguous().view(-1)[s_start : s_start + num_q_heads]
    if window:
        backend(output).attention(queries, cache, sinks, results, min(window, length))
    else:
        results.zero_()
    return output


def _check_yarn(
    base: float, interpolation_scale: float, offset: float, scale: float, multiplier: float, head_dim: int
) -> Yarn:
    check_finite(rope_base=base, interpolation_scale=interpolation_scale)
    check_finite(yarn_offset=offset, yarn_scale=scale, yarn_multiplier=multiplier)
    if base <= 0:
        raise RuntimeError(f"rope_base: expected a positive number, got {base}")
    check_sizes(2, MAX_HEAD_DIM, attn_head_dim=head_dim)
    if head_dim % 2:
        raise RuntimeError(f"attn_head_dim: expected an even number, got {head_dim}")
    return Yarn(base, interpolation_scale, offset, scale, multiplier)
