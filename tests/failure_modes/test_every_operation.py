"""The faults that any operation could have, tried on all of them, forward and backward.

Each operation's own tests compare it with its mathematics. These compare it with itself, in harder circumstances.
"""

import contextlib
import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megablocks
from megablocks import _ops, blocksparse, functional, gg_backend, gg_ops, gpt_oss, ops, routing, stk
from megablocks.backend import kernels
from tests.failure_modes.inputs import ALIGNED, AWKWARD, batch
from tests.failure_modes.operations import CALLS, FOLLOWING_AUTOCAST, PLAIN_TORCH, WAITING, parameters

TOKENS = 37
NEVER_WAITING = [name for name in CALLS if name not in WAITING]
ON_DATA_ALONE = ["stk.ops.mul", "stk.ops.sum", "stk.ops.ones_like", "blocksparse.from_stk"]

every_operation = pytest.mark.parametrize("name", CALLS)


def inputs(name, device, tokens=TOKENS, dtype=None, **options):
    """By default in the dtype that has the device's most particular code."""
    dtype = dtype or (torch.float32 if str(device) == "cpu" else torch.bfloat16)
    return [batch(tokens, dtype, **options)[parameter].to(device, copy=True) for parameter in parameters(name)]


def pattern(like):
    """The same gradient on every device, made without the host."""
    return (torch.arange(like.numel(), device=like.device) % 7 - 2.5).view(like.shape).to(like.dtype)


def run(call, tensors, gradient=pattern):
    """The outputs, then the gradients of the inputs that have one."""
    tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    outputs = call(*tensors)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    roots, leaves = ([tensor for tensor in group if tensor.requires_grad] for group in (outputs, tensors))
    grads = torch.autograd.grad(roots, leaves, list(map(gradient, roots)), allow_unused=True) if roots else ()
    assert all(grad is None or grad.dtype == leaf.dtype for grad, leaf in zip(grads, leaves))
    return [tensor.detach() for tensor in (*outputs, *grads) if tensor is not None]


def assert_same(actual, expected, tolerance=0):
    """Each element, to within `tolerance` of its own size plus the tensor's typical size. NaN fails."""
    assert len(actual) == len(expected)
    for value, wanted in zip(actual, expected):
        relative = tolerance if wanted.is_floating_point() else 0
        typical = wanted.double().square().mean().sqrt().nan_to_num().item()
        torch.testing.assert_close(value.cpu(), wanted.cpu(), rtol=relative, atol=relative * typical)


def rounding(device):
    return 1e-5 if device.type == "cpu" else 4e-2


@contextlib.contextmanager
def poisoned_memory():
    """Every new tensor starts as NaN, or as the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_no_public_operation_is_left_out():
    packages = dict(megablocks=megablocks, functional=functional, gg_ops=gg_ops, gg_backend=gg_backend, ops=ops)
    packages.update({"stk.ops": stk.ops}, kernels=kernels, blocksparse=blocksparse, routing=routing, gpt_oss=gpt_oss)
    public = {
        f"{prefix}.{name}"
        for prefix, package in packages.items()
        for name in package.__all__
        if inspect.isfunction(getattr(package, name))
    }
    not_of_tokens = {f"functional.{de}quantize_{format}" for de in ("", "de") for format in ("fp8", "int4", "mxfp4")}
    not_of_tokens |= {"megablocks.get_load_balancing_loss", "functional.set_batch_invariant", "functional.set_sm_limit"}
    assert public - set(CALLS) == not_of_tokens | {"functional.sharded_experts"}  # which needs several ranks


@pytest.mark.parametrize("tokens", [0, 1, TOKENS])
@every_operation
def test_no_result_depends_on_unwritten_memory(name, device, tokens):
    tensors = inputs(name, device, tokens)
    with poisoned_memory(), torch.autograd.set_detect_anomaly(True):  # which also sees the gradients in between
        poisoned = run(CALLS[name], tensors)
    assert_same(poisoned, run(CALLS[name], tensors), rounding(device))
    assert_same(tensors, inputs(name, device, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "sizes"), [(0, ALIGNED), (TOKENS, ALIGNED), (TOKENS, AWKWARD)])
@every_operation
def test_the_gpu_agrees_with_the_cpu(name, tokens, sizes):
    tensors = inputs(name, "cuda", tokens, sizes=sizes)
    assert_same(run(CALLS[name], tensors), run(CALLS[name], [tensor.cpu() for tensor in tensors]), 4e-2)


def column_major(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def with_gaps(tensor):
    """Every second element of a buffer of rubbish, starting at an address that is not aligned."""
    buffer = tensor.new_full((*tensor.shape, 2), torch.nan if tensor.is_floating_point() else 1)
    return buffer[..., 1].copy_(tensor)


@pytest.mark.parametrize("view", [column_major, with_gaps])
@every_operation
def test_strides_change_nothing(name, device, view):
    def broadcast(like):
        return like.new_ones(like.shape[-1:]).cumsum(-1).remainder(3).expand(like.shape)

    tensors = inputs(name, device)
    expected = run(CALLS[name], tensors, lambda like: broadcast(like).contiguous())
    assert_same(run(CALLS[name], list(map(view, tensors)), broadcast), expected, rounding(device))


@pytest.mark.parametrize("name", [name for name in CALLS if len(parameters(name)) > 1 and name not in ON_DATA_ALONE])
def test_mixed_devices_are_refused(name, device):
    """With a tensor on `meta`, an operator that did not check would run its fake and return rubbish."""
    for index, parameter in enumerate(parameters(name)):
        may_be_elsewhere = parameter in ("counts", "blocks" if name == "stk.ops.sdd" else None)
        if not may_be_elsewhere:
            tensors = inputs(name, device)
            tensors[index] = tensors[index].to("meta" if device.type == "cpu" else "cpu")
            with pytest.raises((ValueError, RuntimeError), match="expected a tensor on"):
                CALLS[name](*tensors)


@every_operation
def test_autocast_is_followed_or_ignored_whole(name, device):
    tensors = inputs(name, device, dtype=torch.float32)
    actual = run(torch.autocast(device.type, torch.bfloat16)(CALLS[name]), tensors)
    if name in FOLLOWING_AUTOCAST:
        assert actual[0].dtype == torch.bfloat16
        expected = run(CALLS[name], inputs(name, device, dtype=torch.bfloat16))
        assert_same([value.to(wanted.dtype) for value, wanted in zip(actual, expected)], expected, 4e-2)
    else:
        assert_same(actual, run(CALLS[name], tensors))


@pytest.mark.gpu
@every_operation
def test_repeats_bit_for_bit(name):
    tensors = inputs(name, "cuda", 512)
    first = run(CALLS[name], tensors)
    for _ in range(20):
        assert all(map(torch.equal, run(CALLS[name], tensors), first))


@pytest.mark.gpu
@every_operation
def test_runs_on_the_current_stream(name):
    tensors, fresh, stream = inputs(name, "cuda"), inputs(name, "cuda", seed=1), torch.cuda.Stream()
    expected = run(CALLS[name], fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # cycles: work on another stream would see the old inputs
        actual = run(CALLS[name], [tensor.copy_(new) for tensor, new in zip(tensors, fresh)])
    stream.synchronize()
    assert_same(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NEVER_WAITING)
def test_a_graph_follows_new_inputs(name):
    tensors, fresh, graph = inputs(name, "cuda"), inputs(name, "cuda", seed=1), torch.cuda.CUDAGraph()
    run(CALLS[name], fresh)
    torch.cuda.set_sync_debug_mode("error")  # a wait inside the capture would spoil later tests
    try:
        expected = run(CALLS[name], fresh)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        replayed = run(CALLS[name], tensors)
    for tensor, new in zip(tensors, fresh):
        tensor.copy_(new)
    graph.replay()
    assert_same(replayed, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_operation
def test_runs_on_the_tensors_device(name):
    actual = run(CALLS[name], inputs(name, "cuda:1"))
    assert torch.cuda.current_device() == 0 and all(value.device.index == 1 for value in actual)
    assert_same(actual, run(CALLS[name], inputs(name, "cuda:0")))


class OurOperators(TorchDispatchMode):
    """Notes the arguments of each one's first call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith(_ops.add_op_namespace_prefix("")):
            self.calls.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


@every_operation
def test_operators_keep_to_their_schemas_and_fakes(name, device):
    with OurOperators() as seen:
        run(CALLS[name], inputs(name, device))
    assert bool(seen.calls) == (name not in PLAIN_TORCH)
    for operator, args in seen.calls.items():
        args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", NEVER_WAITING)
def test_one_whole_graph_serves_any_batch(name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="eager", dynamic=True)
    for tokens in (TOKENS, 1100):
        tensors = inputs(name, "cpu", tokens)
        with torch.compiler.set_stance("default" if tokens == TOKENS else "fail_on_recompile"):
            assert_same(run(compiled, tensors), run(CALLS[name], tensors), 1e-5)


@pytest.mark.gpu
@every_operation
def test_triton_does_not_compile_for_each_batch_size(name, monkeypatch):
    for tokens in (1000, 1001, 1024, 1028, 1040, 1041):
        run(CALLS[name], inputs(name, "cuda", tokens))
    compiled = []
    runtime = pytest.importorskip("triton").knobs.runtime
    monkeypatch.setattr(runtime, "jit_cache_hook", lambda *, fn, **_: compiled.append(fn.name))
    for tokens in (1033, 1056, 1071, 1100):
        run(CALLS[name], inputs(name, "cuda", tokens))
    assert not compiled
