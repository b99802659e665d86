"""Both exchanges against the float64 mathematics of the whole layer: over gloo, and over NCCL on one shared GPU."""

import copy
import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from benchmarks._formula import routed_experts
from benchmarks._mirror import mirrored_ranks
from megablocks import dMoE, functional
from megablocks.backend import passes
from megablocks.backend.operands import Wanted
from megablocks.backend.reference.fp8_gemm import rounded
from megablocks.functional import AccumulatedWeight, LoRAWeight, sharded_experts
from megablocks.functional._exchanges import Sharding, _ranks_of_tokens
from tests.checks import assert_rows_close
from tests.distributed.test_expert_parallel import my_shard, twins
from tests.distributed.world import rank_device
from tests.layers.reference import assert_steps_close, build, clear_losses, reference_step, step

H, F = 128, 128
EVEN, UNEVEN, NONE = (96, 96, 96, 96), (150, 0, 37, 64), (0, 0, 0, 0)
FP8 = dict(precision="fp8")
each_exchange = pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])


def precision():
    """(dtype, tolerance). On the GPU it is that of the fast kernels."""
    return (torch.bfloat16, 4e-2) if rank_device() == "cuda" else (torch.float32, 1e-4)


def my_tokens(tokens):
    return slice(sum(tokens[: dist.get_rank()]), sum(tokens[: dist.get_rank() + 1]))


def mine(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


class Problem:
    """The tokens and the experts of all ranks. Some ids are skipped, and some repeat within a token."""

    def __init__(self, tokens=EVEN, experts=8, top_k=3):
        (dtype, self.tolerance), total = precision(), sum(tokens[: dist.get_world_size()])
        shapes = dict(x=(total, H), weights=(total, top_k), w_up=(experts, 2 * F, H), w_down=(experts, H, F))
        shapes.update(up_bias=(experts, 2 * F), down_bias=(experts, H))
        self.whole = {
            name: (torch.randn(shape) * (H**-0.5 if len(shape) == 3 else 1)).to(rank_device(), dtype)
            for name, shape in shapes.items()
        }
        self.whole["weights"].abs_()  # or the terms of a repeated id might cancel
        self.grad = torch.randn(total, H).to(rank_device(), dtype)
        self.ids = torch.randint(-1, experts + 1, (total, top_k)).to(rank_device())
        self.tokens, self.max_tokens = my_tokens(tokens), None if tokens == EVEN else max(tokens)

    def share(self, name, tensor):
        return tensor[self.tokens] if name in ("x", "weights", "out") else mine(tensor)

    def leaves(self):
        return {name: self.share(name, tensor).clone().requires_grad_() for name, tensor in self.whole.items()}

    def run(self, exchange, x, weights, **experts):
        ids = self.ids[self.tokens]
        return sharded_experts(x, ids, weights, **experts, exchange=exchange, max_tokens=self.max_tokens)

    def step(self, run, leaves):
        out = run(**leaves)
        out.backward(self.grad[self.tokens])
        return {"out": out.detach(), **{name: t.grad for name, t in leaves.items() if getattr(t, "requires_grad", 0)}}

    def check(self, results):
        leaves = {name: tensor.double().requires_grad_() for name, tensor in self.whole.items()}
        x, weights, w_up, w_down, up_bias, down_bias = leaves.values()
        out = routed_experts(x, self.ids, weights, w_up, w_down, up_bias=up_bias, down_bias=down_bias)
        grads = torch.autograd.grad(out, list(leaves.values()), self.grad.double(), materialize_grads=True)
        expected = dict(zip(leaves, grads), out=out)
        for name, value in results.items():
            wanted = self.share(name, expected[name])
            if name == "weights":  # by columns, since a token's few may all be near zero
                value, wanted = value.T, wanted.T
            assert_rows_close(value, wanted, self.tolerance, name)


def assert_same_bits(first, second):
    assert not [name for name in first if not torch.equal(first[name], second[name])]


def function_matches(exchange, tokens, experts, top_k):
    problem = Problem(tokens, experts, top_k)
    run = functools.partial(problem.run, exchange)
    first, second = problem.step(run, problem.leaves()), problem.step(run, problem.leaves())
    with torch.no_grad():
        inferred = run(**problem.leaves(), out=(out := torch.empty_like(first["out"])))
    assert inferred is out and len(first) == 7
    problem.check(first)
    problem.check({"out": out})
    assert_same_bits(first, second)


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(EVEN, 8, 2), (UNEVEN, 8, 6), (UNEVEN, 4, 1), (NONE, 4, 2)])
@each_exchange
def test_the_function_matches_and_repeats(any_world, exchange, tokens, experts, top_k):
    any_world.run(function_matches, exchange, tokens, experts, top_k)


def layers(exchange, **fields):
    fields.update(hidden_size=H, ffn_hidden_size=4 * F, mlp_type="glu", expert_parallel_exchange=exchange)
    return twins(dMoE, device=rank_device(), dtype=precision()[0], **fields)


def layer_matches(exchange, tokens, call=None, **fields):
    whole, layer = layers(exchange, expert_parallel_max_tokens=max(tokens), **fields)
    (dtype, tolerance), tokens = precision(), tokens[: dist.get_world_size()]
    batches = [torch.randn(2, count, H).to(rank_device(), dtype) for count in tokens]
    first, second = (step(layer, *batches[dist.get_rank()], call and call(layer)) for _ in range(2))
    clear_losses()
    references = [reference_step(whole, *batch) for batch in batches]
    expected = references[dist.get_rank()]
    for name, _ in layer.experts.mlp.named_parameters(prefix="experts.mlp"):
        expected[name] = my_shard(name, sum(each[name] for each in references), layer.args) / len(tokens)
    assert_steps_close(first, expected, tolerance)
    assert_same_bits(first, second)


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [
        (EVEN, dict(moe_num_experts=8, moe_top_k=4)),
        (UNEVEN, dict(moe_num_experts=4, moe_top_k=2, shared_expert=True, shared_expert_hidden_size=F)),
        (UNEVEN, dict(moe_num_experts=2, moe_top_k=2)),  # four ranks split the features too
    ],
    ids=["even", "shared", "two experts"],
)
@each_exchange
def test_the_layer_matches_and_repeats(any_world, exchange, tokens, fields):
    any_world.run(layer_matches, exchange, tokens, **fields)


def ranks_need_different_gradients(exchange, trained):
    """Rank 1 has no tokens, and nothing that needs a gradient."""
    problem = Problem(UNEVEN)
    leaves = problem.leaves()
    for name, leaf in leaves.items():
        leaf.requires_grad_(name == trained and dist.get_rank() == 0)
    results = problem.step(functools.partial(problem.run, exchange), leaves)
    assert (trained in results) == (dist.get_rank() == 0)
    problem.check(results)


@pytest.mark.parametrize("trained", ["x", "weights", "w_down"])
@each_exchange
def test_ranks_need_different_gradients(any_pair, exchange, trained):
    any_pair.run(ranks_need_different_gradients, exchange, trained)


def checkpointed_ranks_save_different_tensors(exchange):
    """Only rank 0's `x` needs a gradient, so only there does the sine save anything after the exchange."""
    problem = Problem(UNEVEN)
    leaves = problem.leaves()
    leaves["x"].requires_grad_(dist.get_rank() == 0)

    def block(**leaves):
        return problem.run(exchange, **leaves) + 0 * leaves["x"].sin()

    problem.check(problem.step(functools.partial(checkpoint, block, use_reentrant=False), leaves))


@each_exchange
def test_checkpointed_ranks_save_different_tensors(worlds, exchange):
    worlds[2].run(checkpointed_ranks_save_different_tensors, exchange)


def backward_again(exchange):
    problem = Problem()
    leaves, grad = problem.leaves(), problem.grad[problem.tokens]
    x, out = leaves["x"], problem.run(exchange, **leaves)
    torch.autograd.grad(out, leaves["w_up"], -grad, retain_graph=True)  # this sends a gradient that nothing reads
    (grad_x,) = torch.autograd.grad(out, x, grad, create_graph=True)
    problem.check({"x": grad_x.detach()})
    for name in ("x", "weights", "w_up", "w_down"):  # the square keeps each in the graph
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(grad_x.sum() + leaves[name].square().sum(), leaves[name], retain_graph=True)


@each_exchange
def test_a_second_pass_is_right_and_a_second_derivative_refused(worlds, exchange):
    worlds[2].run(backward_again, exchange)


def other_weights(exchange, kind):
    problem = Problem(UNEVEN)
    leaves, buffers = problem.leaves(), {}
    for name in ("w_up", "w_down"):
        weight = leaves[name].detach()
        if kind == "accumulated":
            buffers[name] = torch.zeros_like(weight, dtype=torch.float32)
            leaves[name] = AccumulatedWeight(weight, buffers[name])
        else:
            quantize, dequantize = (getattr(functional, f"{verb}_{kind}") for verb in ("quantize", "dequantize"))
            leaves[name] = quantize(weight)
            problem.whole[name] = dequantize(quantize(problem.whole[name]), torch.float32)
    problem.check({**problem.step(functools.partial(problem.run, exchange), leaves), **buffers})


@pytest.mark.parametrize("kind", ["accumulated", "fp8", "int4", "mxfp4"])
@each_exchange
def test_other_weights(any_pair, exchange, kind):
    any_pair.run(other_weights, exchange, kind)


def adapters_on_a_packed_base(exchange):
    """The factors alone need a gradient."""
    problem, factors = Problem(UNEVEN), {}
    leaves = {name: leaf.detach() for name, leaf in problem.leaves().items()}
    for name in ("w_up", "w_down"):
        base, (experts, outputs, _) = problem.whole[name], problem.whole[name].shape
        a, b = (torch.randn(experts, *shape).to(base) / 8 for shape in ((8, H), (outputs, 8)))
        exact = [each.double().requires_grad_() for each in (a, b)]
        factors[name] = [mine(each).clone().requires_grad_() for each in (a, b)], exact
        leaves[name] = LoRAWeight(functional.quantize_int4(leaves[name]), *factors[name][0], 0.5)
        base = functional.dequantize_int4(functional.quantize_int4(base), torch.float64)
        problem.whole[name] = base + 0.5 * exact[1] @ exact[0]
    out = problem.step(functools.partial(problem.run, exchange), leaves)["out"]
    x, weights, w_up, w_down, up_bias, down_bias = (tensor.double() for tensor in problem.whole.values())
    expected = routed_experts(x, problem.ids, weights, w_up, w_down, up_bias=up_bias, down_bias=down_bias)
    expected.backward(problem.grad.double())
    assert_rows_close(out, expected[problem.tokens], problem.tolerance)
    for ours, exact in factors.values():
        for factor, wanted in zip(ours, exact):
            assert_rows_close(factor.grad.flatten(1), mine(wanted.grad).flatten(1), problem.tolerance)
    with pytest.raises(TypeError, match="colour"):
        problem.run(exchange, **leaves, colour=1)


@each_exchange
def test_adapters_on_a_packed_base(any_pair, exchange):
    any_pair.run(adapters_on_a_packed_base, exchange)


def assert_near(actual, expected, tolerance, name):
    """For FP8, whose error in a single row may be twice that in the whole."""
    assert (actual - expected).norm() <= tolerance * expected.norm(), name


def tokens_travel_as_fp8(exchange, tokens, casts):
    """It is `moe_experts` on tokens that went through the recipe's cast."""
    problem = Problem(tokens)
    whole, leaves = {name: t.clone().requires_grad_() for name, t in problem.whole.items()}, problem.leaves()
    whole["x"] = rounded(problem.whole["x"], 1).to(problem.grad.dtype).requires_grad_()

    def cast(tensors):
        weights = ("w_up", "w_down") if casts else ()
        return {**tensors, **{name: functional.quantize_fp8(tensors[name], trainable=True) for name in weights}}

    problem.run(exchange, **cast(leaves), **FP8).backward(problem.grad[problem.tokens])
    x, weights, w_up, w_down, up_bias, down_bias = cast(whole).values()
    out = functional.moe_experts(x, problem.ids, weights, w_up, w_down, up_bias=up_bias, down_bias=down_bias, **FP8)
    out.backward(problem.grad)
    tolerance = 1e-4 if rank_device() == "cpu" else 0.1 if casts else 1e-2  # a rank's rows choose its kernels
    assert_near(problem.run(exchange, **cast(leaves), **FP8), out[problem.tokens], tolerance, "out")
    for name, leaf in leaves.items():
        assert_near(leaf.grad, problem.share(name, whole[name].grad), tolerance, name)


@pytest.mark.parametrize(("tokens", "casts"), [(UNEVEN, False), (EVEN, True)])
@each_exchange
def test_tokens_travel_as_fp8(any_pair, exchange, tokens, casts):
    any_pair.run(tokens_travel_as_fp8, exchange, tokens, casts)


def work_beside_traffic():
    """The shared expert lies between sending and waiting, and so does the up projection's gradient."""
    (_, layer), events = layers("all_to_all", shared_expert=True), []
    send, backward = dist.all_to_all_single, passes.backward

    def logged_send(out, rows, *sizes, async_op=False, **options):
        work = send(out, rows, *sizes, async_op=async_op, **options)
        if not async_op or rows.shape[1] != H:
            return work
        events.append("send")
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def logged_backward(operands, grad, preact, thin, wanted):
        events.extend(["grad w_up"] * (preact is None and Wanted(*wanted).weight))
        return backward(operands, grad, preact, thin, wanted)

    layer.shared_expert.register_forward_hook(lambda *_: events.append("shared"))
    sending = mock.patch.object(dist, "all_to_all_single", logged_send)
    with sending, mock.patch.object(passes, "backward", logged_backward):
        step(layer, *torch.randn(2, 9, H))
    assert events == ["send", "shared", "wait", "send", "grad w_up", "wait"]


def test_work_beside_traffic(worlds):
    worlds[2].run(work_beside_traffic)


def ranks_disagree():
    rank = dist.get_rank()

    def run(exchange, tokens=4, hidden=8, top_k=2, experts=2, dtype=torch.float32, **options):
        x, weights = torch.randn(tokens, hidden, dtype=dtype, requires_grad=True), torch.rand(tokens, top_k)
        w_up, w_down = (torch.randn(experts, *shape, dtype=dtype) for shape in ((8, hidden), (hidden, 4)))
        ids = torch.tensor([0, experts]).repeat(tokens, top_k)[:, :top_k]
        return sharded_experts(x, ids, weights, w_up, w_down, exchange=exchange, **options)

    for difference in (dict(hidden=16), dict(top_k=3), dict(experts=4), dict(dtype=torch.bfloat16), FP8):
        with pytest.raises(ValueError, match=rf"the same H, K, number of experts and dtype.*ranks \[{1 - rank}\]"):
            run("all_to_all", **difference if rank else {})
        with pytest.raises(RuntimeError, match="expected the same number of tokens"):
            run("all_gather", **difference if rank else {})
    with pytest.raises(RuntimeError, match="expected the same number of tokens"):
        run("all_gather", tokens=4 + rank)
    with torch.set_grad_enabled(rank == 0):
        out = run("all_to_all")
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"ranks \[1\] ran forward with gradients disabled"):
            out.sum().backward()

    for exchange in ("all_to_all", "all_gather"):
        with pytest.raises(ValueError, match="x: expected at most max_tokens=3 tokens, got 4"):
            run(exchange, max_tokens=3)
        with pytest.raises(ValueError, match="max_rows: expected at least the 8 slots"):
            run(exchange, max_rows=7)
    with pytest.raises(ValueError, match="exchange: expected one of"):
        run("ring")
    with pytest.raises(ValueError, match="w_up: expected at least 1 expert"):
        run("all_to_all", experts=0)
    with pytest.raises(TypeError, match="group: expected a ProcessGroup"):
        run("all_to_all", group=[0, 1])

    problem = Problem()
    frozen = {name: leaf.detach() for name, leaf in problem.leaves().items()}
    with pytest.raises(ValueError, match="out: expected a call that needs no gradient"):
        problem.run("all_to_all", **frozen, activation=torch.nn.PReLU(), out=torch.empty_like(frozen["x"]))
    frozen["w_down"].requires_grad_(rank == 0)
    in_a_group = functools.partial(problem.run, "all_gather", group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="need for gradients on every rank"):
        torch.compile(in_a_group, fullgraph=True, backend="aot_eager")(**frozen)


def test_ranks_that_disagree_get_an_error(worlds):
    worlds[2].run(ranks_disagree)


@pytest.mark.parametrize(
    "fields",
    [
        dict(expert_parallel_exchange="ring"),
        dict(expert_parallel_max_tokens=-1),
        dict(expert_parallel_max_load=2),
        dict(expert_parallel_max_load=0.5, expert_parallel_exchange="all_gather"),
    ],
)
def test_bad_arguments(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))}: expected"):
        build(**fields)


@given(st.sampled_from([1, 2, 4, 8, 16]), st.sampled_from([1, 2, 8]), st.integers(1, 6), st.integers(0, 2**16))
def test_a_token_goes_once_to_each_rank_that_it_needs(ranks, experts, top_k, seed):
    ids, local = random.Random(seed).choices(range(-1, experts + 1), k=top_k), max(experts // ranks, 1)
    targets = _ranks_of_tokens(torch.tensor([ids], dtype=torch.int32), experts, Sharding.of(experts, ranks, 0))
    holders = [rank for rank in range(ranks) if any(rank * local % experts + each in ids for each in range(local))]
    assert sorted(rank for rank in targets[0].tolist() if 0 <= rank < ranks) == holders


@pytest.mark.parametrize(("ranks", "rows"), [(2, 1.99), (4, 3.63), (8, 5.34)])
def test_bytes_handed_to_the_collectives(ranks, rows):
    tokens, hidden, experts, top_k = 4096, 16, 128, 8
    weights, ids = torch.rand(tokens, experts).topk(top_k)
    x, w_up, w_down = (torch.randn(shape) for shape in [(tokens, hidden), (128 // ranks, 2, 16), (128 // ranks, 16, 1)])
    with mirrored_ranks(ranks, experts) as sent:
        sharded_experts(x.requires_grad_(), ids, weights.requires_grad_(), w_up, w_down).sum().backward()
    pairs = sum(len(set(token)) for token in (ids // (experts // ranks)).tolist())
    assert pairs / tokens == pytest.approx(rows, abs=0.04)
    # x, the results and their gradients; ids, weights and the weights' gradient; three numbers for each rank.
    assert sum(sent) == 4 * (pairs * (4 * hidden + 3 * top_k) + 3 * ranks)


def test_fp8_halves_the_bytes_of_the_input():
    x, w_up, w_down = (torch.randn(shape).bfloat16() for shape in [(8, 512), (1, 2, 512), (1, 512, 1)])
    with mirrored_ranks(2, 2) as sent:
        sharded_experts(x, torch.ones(8, 1, dtype=torch.int64), torch.ones(8, 1), w_up, w_down, **FP8)
    assert sent[1] == 8 * (512 + 4 * 4) and sent[-1] == x.nbytes


def replays_from_a_graph(**fields):
    _, layer = layers("all_gather", moe_num_experts=8, moe_loss_weight=0, expert_parallel_max_load=1.5, **fields)
    torch.manual_seed(dist.get_rank())
    batches = torch.randn(3, 2, 96, H, device="cuda").bfloat16()
    eager = copy.deepcopy(layer)
    expected = [step(eager, *batch) for batch in batches]
    static, stream, graph = batches[0].clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(layer, *static)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL's watchdog polls events
        results = step(layer, *static)
    replayed = []
    for batch in batches:
        static.copy_(batch)
        graph.replay()
        replayed.append({name: value.clone() for name, value in results.items()})
    for actual, wanted in zip(replayed, expected):
        assert_same_bits(actual, wanted)


@pytest.mark.gpu
def test_the_all_gather_layer_replays_from_a_graph(worlds):
    worlds["nccl", 2].run(replays_from_a_graph)
    worlds["nccl", 2].run(replays_from_a_graph, **FP8)


def compiles_whole():
    backend = "inductor" if rank_device() == "cuda" else "aot_eager"
    whole_graph = functools.partial(torch.compile, fullgraph=True, backend=backend)
    layer_matches("all_gather", (96, 80), whole_graph, expert_parallel_max_load=2, shared_expert=True)
    problem = Problem()
    problem.check(problem.step(whole_graph(functools.partial(problem.run, "all_gather")), problem.leaves()))
    in_fp8 = functools.partial(problem.run, "all_gather", **FP8)
    assert_steps_close(*(problem.step(run, problem.leaves()) for run in (whole_graph(in_fp8), in_fp8)), 1e-2)


def test_the_all_gather_exchange_compiles_whole(any_pair):
    any_pair.run(compiles_whole, timeout=120)
