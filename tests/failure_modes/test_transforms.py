"""Every operation and layer under forward mode, a second derivative, `torch.func` and tensor subclasses.

Each gives the right result, or an error of ours that says what it lacks.
"""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from megablocks import MoE, dMoE, gg_ops, layers, routing
from megablocks.layers import moe
from megablocks.layers.mlp import scale_gradient
from tests.failure_modes.inputs import batch
from tests.failure_modes.operations import CALLS, PLAIN_TORCH, named, parameters
from tests.layers.reference import build, clear_losses

TOKENS, SIZES, STEP = 9, (32, 16), 1e-6
NO_TANGENT = "megablocks has no forward-mode derivative"
NO_SECOND_DERIVATIVE = named("functional.", "blocksparse.softmax")
WITH_OPERATORS = [name for name in CALLS if name not in PLAIN_TORCH]


def inputs(name, device="cpu", dtype=torch.float64, sizes=SIZES, seed=0):
    tensors = [batch(TOKENS, dtype, sizes, seed)[parameter].to(device, copy=True) for parameter in parameters(name)]
    widen = dtype == torch.float64 and not name.startswith(("gpt_oss", "routing.expand"))
    return [tensor.double() if widen and tensor.is_floating_point() else tensor for tensor in tensors]


def floats_of(outputs):
    """All that could have a derivative, as one vector."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    floats = [out.flatten().double() for out in outputs if out.is_floating_point()]
    return torch.cat(floats) if floats else torch.zeros(1, dtype=torch.float64)


def functions_of_one_input(name, tensors):
    """Each floating-point input, with the call as a function of it alone."""

    def call(index, value):
        return floats_of(CALLS[name](*tensors[:index], value, *tensors[index + 1 :]))

    return [(functools.partial(call, index), x) for index, x in enumerate(tensors) if x.is_floating_point()]


def difference(function, x, direction):
    return (function(x + STEP * direction) - function(x - STEP * direction)).detach() / (2 * STEP)


def by_jvp(function, x, direction):
    return torch.func.jvp(function, (x,), (direction,))[1]


def by_duals(function, x, direction):
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction)))
    return torch.zeros_like(out) if tangent is None else tangent


def assert_tangent_or_refusal(forward_mode, function, x):
    direction = torch.randn_like(x)
    try:
        tangent = forward_mode(function, x, direction)
    except NotImplementedError as error:
        assert NO_TANGENT in str(error)
    else:
        torch.testing.assert_close(tangent, difference(function, x, direction), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("forward_mode", "requires_grad"), [(by_jvp, False), (by_duals, False), (by_duals, True)])
@pytest.mark.parametrize("name", CALLS)
def test_a_tangent_is_right_or_refused(name, forward_mode, requires_grad):
    for function, x in functions_of_one_input(name, inputs(name)):
        assert_tangent_or_refusal(forward_mode, function, x.detach().requires_grad_(requires_grad))


@pytest.mark.parametrize("forward_mode", [by_jvp, by_duals])
@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("name", named("functional.moe_experts"))
def test_the_experts_fastest_paths_drop_no_tangent(device, name, grad_mode, forward_mode):
    for function, x in functions_of_one_input(name, inputs(name, device, torch.bfloat16, (128, 64))):
        with torch.set_grad_enabled(grad_mode), pytest.raises(NotImplementedError, match=NO_TANGENT):
            forward_mode(function, x, torch.ones_like(x))


def hub_layer():
    layer = layers.MegaBlocksMoeMLP()
    layer.router, layer.experts = torch.nn.Linear(16, 6), torch.nn.Module()
    layer.experts.gate_up_proj = torch.nn.Parameter(torch.randn(6, 16, 8))
    layer.experts.down_proj = torch.nn.Parameter(torch.randn(6, 4, 16))
    return layer


def unfused(layer):
    layer.experts.mlp.register_forward_hook(lambda *_: None)
    return layer


LAYERS = {
    "MoE": lambda: build(MoE),
    "dMoE": lambda: build(dMoE, mlp_type="glu", shared_expert=True, moe_zloss_weight=0.1),
    "MoE-unfused": lambda: unfused(build(MoE)),
    "dMoE-unfused": lambda: unfused(build(dMoE)),
    "dMoE-sparse-unfused": lambda: unfused(build(dMoE, mlp_impl="sparse")),
    "hub": hub_layer,
}


@pytest.fixture(params=LAYERS)
def layer(request):
    clear_losses()
    yield LAYERS[request.param]().double()
    clear_losses()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("forward_mode", [by_jvp, by_duals])
def test_a_layers_tangent_is_right_or_refused(layer, forward_mode, frozen):
    x = torch.randn(TOKENS, 16, dtype=torch.float64)
    layer.requires_grad_(not frozen)
    assert_tangent_or_refusal(forward_mode, lambda x: floats_of(layer(x)), x)
    for name, weight in layer.named_parameters():

        def call(value, name=name):
            return floats_of(torch.func.functional_call(layer, {name: value}, x))

        assert_tangent_or_refusal(forward_mode, call, weight.detach())


def test_the_autograd_functions_say_what_they_lack():
    counts, scores = torch.ones(4, dtype=torch.int32), torch.rand(2, 4)
    for function in (lambda x: scale_gradient(x, 0.5).sum(), lambda x: build().experts.load_balancing_loss(counts, x)):
        for forward_mode in (by_jvp, by_duals):
            with pytest.raises(NotImplementedError, match=NO_TANGENT):
                forward_mode(function, scores, scores)
        with pytest.raises(NotImplementedError, match=r"megablocks cannot .* torch.func"):
            torch.func.grad(function)(scores)


def test_a_tangent_on_a_gradient_is_refused():
    rows, w_down, counts = inputs("gg_ops.gmm")
    out = gg_ops.gmm(rows.requires_grad_(), w_down, counts)
    with pytest.raises(NotImplementedError, match=NO_TANGENT):
        by_duals(lambda grad: torch.autograd.grad(out, rows, grad)[0], out.detach(), torch.ones_like(out))


def test_a_tangent_under_another_transform_is_refused():
    rows, w_down, counts = inputs("gg_ops.gmm")
    with pytest.raises(NotImplementedError, match=NO_TANGENT):
        torch.func.jacfwd(lambda scale: gg_ops.gmm(rows * scale, w_down, counts))(rows[0])
    with pytest.raises(NotImplementedError, match=NO_TANGENT):
        by_jvp(torch.vmap(lambda rows: gg_ops.gmm(rows, w_down, counts)), rows[None], rows[None])


def test_forward_mode_passes_by_what_needs_no_derivative():
    rows, w_down, counts = inputs("gg_ops.gmm")
    product = gg_ops.gmm(rows, w_down, counts)

    def function(x):
        return x.gather(1, routing.topk_gate(x, 2)) * gg_ops.gmm(rows, w_down, counts)[:, :2]

    for forward_mode in (by_jvp, by_duals):
        torch.testing.assert_close(forward_mode(function, rows, torch.ones_like(rows)), product[:, :2])


@pytest.mark.parametrize("loss", [torch.clone, torch.sin], ids=["linear", "curved"])
@pytest.mark.parametrize("name", [name for name in CALLS if "inference" not in name])
def test_a_second_derivative_is_right_or_refused(name, loss):
    """The cube keeps the gradient in the graph, so a detached part of it gives a wrong number and no error."""
    for function, x in functions_of_one_input(name, inputs(name)):
        if not function(x.detach().requires_grad_()).requires_grad:
            continue

        def gradient(x, function=function):
            out = loss(function(x))
            total = (out * torch.linspace(-1, 2, len(out), dtype=out.dtype)).sum() + x.pow(3).sum()
            return torch.autograd.grad(total, x, create_graph=True)[0]

        x, direction = x.detach().requires_grad_(), torch.randn_like(x)
        try:
            (actual,) = torch.autograd.grad(gradient(x), x, direction)
        except RuntimeError as error:
            assert name in NO_SECOND_DERIVATIVE and "second derivative" in str(error)
        else:
            torch.testing.assert_close(actual, difference(gradient, x, direction), rtol=1e-5, atol=1e-5)


def test_a_layer_refuses_a_second_derivative(layer):
    x = torch.randn(TOKENS, 16, dtype=torch.float64, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (grad,) = torch.autograd.grad(floats_of(layer(x)).sum() + x.pow(3).sum(), x, create_graph=True)
        grad.sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_func_grad_agrees_with_autograd_or_is_refused(name):
    for function, x in functions_of_one_input(name, inputs(name)):
        try:
            actual = torch.func.grad(lambda x, function=function: function(x).sin().sum() + x.sum())(x)
        except NotImplementedError as error:
            assert "megablocks cannot record a gradient" in str(error)
        else:
            x = x.detach().requires_grad_()
            torch.testing.assert_close(actual, torch.autograd.grad(function(x).sin().sum() + x.sum(), x)[0])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", [name for name in WITH_OPERATORS if not name.startswith("megablocks.replicate")])
def test_vmap_agrees_with_a_loop_or_is_refused(name):
    for function, x in functions_of_one_input(name, inputs(name)):
        samples = torch.stack([x, x.flip(0)])
        try:
            actual = torch.vmap(function)(samples)
        except NotImplementedError as error:
            assert "megablocks cannot" in str(error)
        else:
            torch.testing.assert_close(actual, torch.stack([function(sample) for sample in samples]))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_layer_under_torch_func_keeps_no_record(layer):
    x = torch.randn(2, TOKENS, 16, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="megablocks cannot record a gradient"):
        torch.func.grad(lambda x: floats_of(layer(x)).sum())(x[0])
    try:
        actual = torch.vmap(lambda x: floats_of(layer(x)))(x)
    except NotImplementedError as error:
        assert "megablocks cannot" in str(error)
    else:
        assert not moe.get_load_balancing_loss()
        torch.testing.assert_close(actual, torch.stack([floats_of(layer(sample)) for sample in x]))


class Wrapper(torch.Tensor):
    """Hands each operator to the tensor inside."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Quantised(Wrapper):
    """Knows torch's operators alone, as a library's quantised weights do."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":
            return NotImplemented
        return tree_map_only(torch.Tensor, cls, super().__torch_dispatch__(operator, types, args, kwargs))


@pytest.mark.parametrize("name", WITH_OPERATORS)
def test_a_subclass_works_or_is_named(name):
    for function, x in functions_of_one_input(name, inputs(name)):
        torch.testing.assert_close(function(Wrapper(x)), function(x))
        try:
            actual = function(Quantised(x))
        except TypeError as error:
            assert "megablocks expected plain tensors" in str(error) and "got a Quantised" in str(error)
        else:  # it never reached an operator
            torch.testing.assert_close(actual.inner if isinstance(actual, Wrapper) else actual, function(x))


@pytest.mark.parametrize("name", WITH_OPERATORS)
def test_a_dtensor_is_told_to_be_local(name, mesh):
    from torch.distributed.tensor import DTensor

    tensors = inputs(name)
    with pytest.raises(TypeError, match=r"got a DTensor.*to_local\(\)"):
        CALLS[name](*(DTensor.from_local(tensor, mesh) for tensor in tensors))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_dtensor_weight_is_named(mesh, mode):
    from torch.distributed.tensor import DTensor

    x, ids, weights, w_up, *others = inputs("functional.moe_experts")
    w_up = DTensor.from_local(w_up, mesh)
    with mode(), pytest.raises(TypeError, match="w_up: expected a local tensor, got a DTensor"):
        CALLS["functional.moe_experts"](x, ids, weights, w_up, *others)
