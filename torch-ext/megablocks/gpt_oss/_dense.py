"""Embeddings, the RMS norm and the dense layers."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import BFLOAT16, FLOAT32, check_finite, check_operand, check_sizes
from ._operator import backend, writes
from ._views import apart


def linear_flops(input: Tensor, weight: Tensor, *rest: object) -> int:
    return 2 * input.shape[0] * weight.numel()


@writes("output")
def bf16_f32_embeddings(token_ids: Tensor, weight_bf16: Tensor, output: Tensor, threadgroup_size: int) -> Tensor:
    """`output[t] = weight_bf16[token_ids[t]]`, for int32 or int64 ids [T] and a table [V, H].

    An id outside [0, V) raises on the CPU. On a GPU, where that would take a wait, its row is NaN.
    """
    check_sizes(0, threadgroup_size=threadgroup_size)
    check_operand("token_ids", token_ids, (torch.int32, torch.int64), shape=("T",))
    check_operand("weight_bf16", weight_bf16, BFLOAT16, shape=("V", "H"))
    check_operand("output", output, FLOAT32, shape=(token_ids.shape[0], weight_bf16.shape[1]))
    if output.numel():
        backend(output).embeddings(apart(token_ids, output), weight_bf16, output)
    return output


@writes("output")
def f32_bf16w_rmsnorm(input: Tensor, weight_bf16: Tensor, output: Tensor, epsilon: float) -> Tensor:
    """`output = input * rsqrt(mean(input ** 2) + epsilon) * weight_bf16` over each row of [T, H], also in place."""
    check_finite(epsilon=epsilon)
    if epsilon < 0:
        raise RuntimeError(f"epsilon: expected at least 0, got {epsilon}")
    check_operand("input", input, FLOAT32, shape=("T", "H"))
    check_operand("weight_bf16", weight_bf16, BFLOAT16, shape=(input.shape[1],))
    check_operand("output", output, FLOAT32, shape=input.shape)
    if output.numel():
        in_place = input.data_ptr() == output.data_ptr() and input.is_contiguous()
        backend(output).rms_norm(input if in_place else apart(input, output), weight_bf16.contiguous(), output, epsilon)
    return output


@writes("output", flops=linear_flops)
def f32_bf16w_matmul(
    input: Tensor,
    weight_bf16: Tensor,
    bias_bf16: Tensor,
    output: Tensor,
    num_tokens: int,
    num_cols: int,
    num_rows: int,
    threadgroup_size: int,
) -> Tensor:
    """`output = input @ weight_bf16 + bias_bf16`, for input [num_tokens, num_cols] and weights [num_cols, num_rows]."""
    check_sizes(0, num_tokens=num_tokens, num_cols=num_cols, num_rows=num_rows, threadgroup_size=threadgroup_size)
    check_linear(input, weight_bf16, bias_bf16, output, num_tokens, num_cols, num_rows)
    return _linear(input, weight_bf16, bias_bf16, output, accumulate=False)


@writes("output", flops=linear_flops)
def f32_bf16w_matmul_add(
    input: Tensor,
    weight_bf16: Tensor,
    bias_bf16: Tensor,
    output: Tensor,
    num_tokens: int,
    num_cols: int,
    num_rows: int,
    threadgroup_size: int,
) -> Tensor:
    """`output += input @ weight_bf16 + bias_bf16`, with the shapes of `f32_bf16w_matmul`."""
    check_sizes(0, num_tokens=num_tokens, num_cols=num_cols, num_rows=num_rows, threadgroup_size=threadgroup_size)
    check_linear(input, weight_bf16, bias_bf16, output, num_tokens, num_cols, num_rows)
    return _linear(input, weight_bf16, bias_bf16, output, accumulate=True)


@writes("output", flops=linear_flops)
def f32_bf16w_dense_matmul_qkv(input: Tensor, weight_bf16: Tensor, bias_bf16: Tensor, output: Tensor) -> Tensor:
    """`output = input @ weight_bf16 + bias_bf16`: the QKV rows, not yet rotated."""
    check_linear(input, weight_bf16, bias_bf16, output)
    return _linear(input, weight_bf16, bias_bf16, output, accumulate=False)


@writes("output", flops=linear_flops)
def f32_bf16w_dense_matmul_attn_output(input: Tensor, weight_bf16: Tensor, bias_bf16: Tensor, output: Tensor) -> Tensor:
    """`output += input @ weight_bf16 + bias_bf16`: attention's output projection, added to the residual."""
    check_linear(input, weight_bf16, bias_bf16, output)
    return _linear(input, weight_bf16, bias_bf16, output, accumulate=True)


@writes("output", flops=linear_flops)
def f32_bf16w_dense_matmul_mlp_gate(input: Tensor, weight_bf16: Tensor, bias_bf16: Tensor, output: Tensor) -> Tensor:
    """`output = input @ weight_bf16 + bias_bf16`: the router's logits."""
    check_linear(input, weight_bf16, bias_bf16, output)
    return _linear(input, weight_bf16, bias_bf16, output, accumulate=False)


def check_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    output: Tensor,
    tokens: int | str = "num_tokens",
    inputs: int | str = "num_cols",
    outputs: int | str = "num_rows",
) -> None:
    check_operand("input", input, FLOAT32, shape=(tokens, inputs))
    check_operand("weight_bf16", weight, BFLOAT16, shape=(input.shape[1], outputs))
    check_operand("bias_bf16", bias, BFLOAT16, shape=(weight.shape[1],))
    check_operand("output", output, FLOAT32, shape=(input.shape[0], weight.shape[1]))


def _linear(input: Tensor, weight: Tensor, bias: Tensor, output: Tensor, *, accumulate: bool) -> Tensor:
    if output.numel():
        backend(output).linear(apart(input, output), weight, bias.contiguous(), output, accumulate)
    return output
