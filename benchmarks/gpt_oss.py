"""The gpt-oss operations at the sizes of gpt-oss-120b, against PyTorch and the card's copy bandwidth.

PyTorch computes in float32, from weights that were widened beforehand. Times are from CUDA graphs. A decoding step's
calls take turns at several sets of weights or caches, together three times the L2 cache. Bandwidth counts each byte
that has to be read or written once, and is left out where arithmetic or latency decides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from benchmarks import _timing
from megablocks import gpt_oss
from megablocks.backend.reference import gpt_oss as reference

HIDDEN, VOCABULARY, EXPERTS, TOP_K = 2880, 201088, 128, 4
HEADS = Q_HEADS, KV_HEADS, HEAD_DIM = 64, 8, 64
QKV = (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM
YARN = 150000.0, 1 / 32, -0.8697, 0.1075, 1.3466
MANY, PREFILL, CONTEXT = 32768, 2048, 32768
COLD_BYTES = 150e6


class Case(NamedTuple):
    """Both calls return the result."""

    ours: _timing.Call
    theirs: _timing.Call
    bytes_moved: int | None = None


def embeddings(tokens: int) -> Case:
    ids, table = torch.randperm(VOCABULARY)[:tokens], torch.randn(VOCABULARY, HIDDEN, dtype=torch.bfloat16)
    out = torch.empty(tokens, HIDDEN)
    return Case(lambda: gpt_oss.bf16_f32_embeddings(ids, table, out, 0), lambda: table[ids].float(), 6 * out.numel())


def rmsnorm(tokens: int) -> Case:
    x, weight, out = torch.randn(tokens, HIDDEN), torch.randn(HIDDEN).bfloat16(), torch.empty(tokens, HIDDEN)
    theirs = functools.partial(rms_norm, x, (HIDDEN,), weight.float(), 1e-5)
    return Case(lambda: gpt_oss.f32_bf16w_rmsnorm(x, weight, out, 1e-5), theirs, 2 * x.nbytes)


def matmul(tokens: int, inputs: int, outputs: int) -> Case:
    (x, weight, bias), out = _dense_layer(tokens, inputs, outputs), torch.empty(tokens, outputs)
    theirs = functools.partial(torch.addmm, bias.float(), x, weight.float())
    streamed = weight.nbytes if tokens == 1 else None
    return Case(lambda: gpt_oss.f32_bf16w_matmul(x, weight, bias, out, tokens, inputs, outputs, 0), theirs, streamed)


def rope(tokens: int) -> Case:
    ours = torch.randn(tokens, Q_HEADS + 2 * KV_HEADS, HEAD_DIM)
    theirs, yarn, turns = ours.clone(), (*YARN[:4], 1.0), _turns(tokens, 1.0)  # repeated, a multiplier would overflow
    moved = 2 * ours[:, :-KV_HEADS].nbytes
    return Case(lambda: gpt_oss.f32_rope(ours, *yarn, tokens, *HEADS, 0, 0), lambda: _rotate(theirs, turns), moved)


def matmul_qkv(tokens: int) -> Case:
    (x, weight, bias), out = _dense_layer(tokens, HIDDEN, QKV), torch.empty(tokens, QKV)
    cache, turns = torch.empty(KV_HEADS, tokens, 2, HEAD_DIM), _turns(tokens, YARN[4])
    product = functools.partial(torch.addmm, bias.float(), x, weight.float())

    def ours() -> Tensor:
        gpt_oss.f32_bf16w_matmul_qkv(x, weight, bias, out, cache, 0, tokens, HIDDEN, *HEADS, 0, tokens, *YARN, 0)
        return out[:, : Q_HEADS * HEAD_DIM]

    def theirs() -> Tensor:
        heads = _rotate(product().view(tokens, -1, HEAD_DIM), turns)
        cache.copy_(heads[:, Q_HEADS:].unflatten(1, (2, KV_HEADS)).permute(2, 0, 1, 3))
        return heads[:, :Q_HEADS].flatten(1)

    return Case(ours, theirs, weight.nbytes if tokens == 1 else None)


def sdpa(tokens: int, past: int, window: int) -> Case:
    """Against the reference: torch's fused attention has no sinks."""
    rows, cache = torch.randn(tokens, QKV) / 8, torch.randn(KV_HEADS, past + tokens, 2, HEAD_DIM)
    sinks, (out, expected) = torch.randn(Q_HEADS).bfloat16(), torch.empty(2, tokens, Q_HEADS, HEAD_DIM)
    arguments = rows, 0, cache, 0, sinks, 0, out, 0, window, cache.stride(0), tokens, past, *HEADS

    def theirs() -> Tensor:
        reference.attention(rows.view(tokens, -1, HEAD_DIM)[:, :Q_HEADS], cache, sinks, expected, window)
        return expected

    return Case(lambda: gpt_oss.f32_sdpa(*arguments), theirs, cache.nbytes if tokens == 1 else None)


def topk(tokens: int) -> Case:
    logits, (ids, weights, _, _) = torch.randn(tokens, EXPERTS), _routing(tokens)

    def ours() -> Tensor:
        gpt_oss.f32_topk(logits, ids, weights, tokens, EXPERTS, TOP_K)
        return weights.view(tokens, TOP_K)

    return Case(ours, lambda: logits.topk(TOP_K).values.softmax(1))


def metadata(tokens: int) -> Case:
    ids, _, _, ranks = routing = _routing(tokens)
    experts, rows = torch.arange(EXPERTS + 1).int(), torch.arange(len(ids))

    def ours() -> Tensor:
        gpt_oss.expert_routing_metadata(*routing, len(ids), EXPERTS)
        return ranks

    def theirs() -> Tensor:
        sorted_ids, slots = ids.sort(stable=True)
        return torch.empty_like(rows).scatter_(0, slots, rows - torch.searchsorted(sorted_ids, experts)[sorted_ids])

    return Case(ours, theirs)


def scatter(tokens: int) -> Case:
    x, out, routing = torch.randn(tokens, HIDDEN), torch.empty(tokens * TOP_K, HIDDEN), _routing(tokens)
    theirs = functools.partial(x.index_select, 0, routing[0].argsort(stable=True) // TOP_K)
    return Case(lambda: gpt_oss.f32_scatter(x, *routing, out, HIDDEN, len(out), TOP_K), theirs, x.nbytes + out.nbytes)


def cases() -> Iterator[tuple[str, int, Callable[[int], Case]]]:
    yield "embeddings", MANY, embeddings
    yield "rmsnorm", MANY, rmsnorm
    yield "rope", MANY, rope
    for tokens in (1, PREFILL):
        for inputs, outputs in ((HIDDEN, QKV), (Q_HEADS * HEAD_DIM, HIDDEN)):
            yield f"matmul, {inputs} to {outputs}", tokens, functools.partial(matmul, inputs=inputs, outputs=outputs)
        yield "matmul_qkv", tokens, matmul_qkv
    yield f"sdpa, {CONTEXT} cached", 1, functools.partial(sdpa, past=CONTEXT, window=2**32 - 1)
    yield "sdpa, full", PREFILL, functools.partial(sdpa, past=0, window=2**32 - 1)
    yield "sdpa, window 128", PREFILL, functools.partial(sdpa, past=0, window=128)
    yield "topk", MANY, topk
    yield "expert_routing_metadata", MANY, metadata
    yield "scatter", MANY // 2, scatter


def _dense_layer(tokens: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    weight = torch.randn(inputs, outputs) / inputs**0.5
    return torch.randn(tokens, inputs), weight.bfloat16(), torch.randn(outputs).bfloat16()


def _turns(tokens: int, multiplier: float) -> Tensor:
    """The rotations as a table of complex numbers, [T, 1, D / 2]."""
    ones = torch.view_as_real(torch.ones(tokens, 1, HEAD_DIM // 2, dtype=torch.complex64))
    reference.rope(ones.flatten(2), 0, reference.Yarn(*YARN[:4], multiplier))
    return torch.view_as_complex(ones)


def _rotate(heads: Tensor, turns: Tensor) -> Tensor:
    torch.view_as_complex(heads[:, :-KV_HEADS].unflatten(2, (-1, 2))).mul_(turns)
    return heads


def _routing(tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ids = torch.randint(EXPERTS, (tokens * TOP_K,), dtype=torch.int32)
    routing = ids, torch.empty(len(ids)), ids.new_empty(EXPERTS + 1), torch.empty_like(ids)
    gpt_oss.expert_routing_metadata(*routing, len(ids), EXPERTS)
    return routing


def measure(make: Callable[[int], Case], tokens: int) -> tuple[Case, dict[str, float]]:
    """Checks one case, then times it."""
    with torch.device("cuda"):
        case = make(tokens)
        copies = [make(tokens) for _ in range(int(COLD_BYTES // (case.bytes_moved or COLD_BYTES)))]
    error = float(torch.dist(case.ours().float(), expected := case.theirs().float()) / expected.norm())
    assert error < 1e-5, error
    del expected
    calls = {name: [getattr(each, name) for each in (case, *copies)] for name in ("ours", "theirs")}
    return case, _timing.take_turns_in_graphs(calls, rounds=5)


def main() -> None:
    _timing.print_environment("triton")
    copy, rows = _timing.copy_bandwidth(), []
    for name, tokens, make in cases():
        case, seconds = measure(make, tokens)
        share = case.bytes_moved and f"{case.bytes_moved / seconds['ours'] / copy:.0%}"
        host = _timing.host_times({"ours": case.ours})["ours"]
        rows.append([name, tokens, 1e6 * seconds["ours"], 1e6 * seconds["theirs"], share, 1e6 * host])
        del case
        torch.cuda.empty_cache()  # each graph has had a pool of its own
    header = ["operation", "tokens", "ours", "PyTorch", "of copy", "host"]
    _timing.print_table(header, rows, title=f"Microseconds a call. A copy moves {copy / 1e12:.2f} TB/s.")


if __name__ == "__main__":
    main()
