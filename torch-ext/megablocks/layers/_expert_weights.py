"""The experts' parameters: how they are drawn, sharded, stored and read."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._checks import check_tensor, checked_integers, is_dtensor
from .._transforms import is_eager
from ..backend.casts import CastWeight
from ..backend.groups import checked_sizes
from ..backend.operands import Projection
from ..functional import grouped_experts
from ..functional._reused_casts import ReusedCasts, hides_changes
from ..functional._scale_gradient import scale_gradient
from . import arguments, common, mpu
from ._local_shard import LocalShard
from .arguments import Arguments, InitFn


def resolve_dtensor(weight: Any) -> Tensor:
    """The local shard of a DTensor. Any other tensor passes."""
    return weight.to_local() if is_dtensor(weight) else weight


def in_precision_of(dtype: torch.dtype, weight: Any) -> Any:
    """A sharded float32 weight for 16-bit tokens. FSDP's mixed precision casts only the parameters that it manages."""
    narrows = isinstance(weight, Tensor) and weight.dtype == torch.float32 and dtype.itemsize == 2
    return weight.to(dtype) if narrows else weight


def fill(weight: Any, whole: Tensor) -> None:
    """Copies `whole` into `weight`. A DTensor takes its part of the first rank's, so that replicas are equal."""
    if is_dtensor(weight):
        from torch.distributed.tensor import distribute_tensor  # slow to import

        whole = distribute_tensor(whole.contiguous(), weight.device_mesh, weight.placements)
    weight.copy_(whole)


def create_moe_expert_weights(
    args: Arguments, num_experts: int, ffn_hidden_size: int, hidden_size: int, init_method: InitFn
) -> Tensor:
    """This rank's part of [E, F, H]. Every rank draws all of it, so a seed means the same at any world size."""
    master = torch.empty(num_experts, ffn_hidden_size, hidden_size, dtype=common.dtype(args), device=args.device)
    init_method(master)
    if mpu.get_expert_parallel_world_size(args) == 1:
        return master
    sharding = mpu._sharding(args)
    shards = master.unflatten(1, (mpu.hidden_sharding_degree(args), -1)).unflatten(0, (sharding.expert_degree, -1))
    return shards[sharding.expert_shard, :, sharding.hidden_shard].clone(memory_format=torch.contiguous_format)


def create_dmoe_expert_weights(
    args: Arguments, num_experts: int, rows: int, columns: int, init_method: InitFn
) -> Tensor:
    """As `create_moe_expert_weights`, with the experts' rows one after another."""
    return create_moe_expert_weights(args, num_experts, rows, columns, init_method).flatten(0, 1)


class ExpertWeights(nn.Module):
    """What all expert MLPs share. Each weight holds one [F, H] matrix for each local expert.

    `w1` is the branch that is activated, `v1` the linear branch of a GLU and `w2` the way back to H.
    """

    _names: ClassVar[tuple[str, ...]] = ("w1", "w2")
    _ranks = 1
    _casts: tuple[list[int], ReusedCasts] | None = None  # with the parameters' versions

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        arguments._check(args)
        self.args = args
        self._is_parallel = bool(args.moe_expert_model_parallelism)
        self.gradient_scale = 1 / mpu.get_expert_parallel_world_size(args) if self._is_parallel else None
        self._ranks = mpu.get_expert_parallel_world_size(args)
        self._experts, self._features = mpu.experts_per_rank(args), mpu.features_per_rank(args)
        for name in self._names:
            self.register_parameter(name, nn.Parameter(self._draw(name, args).contiguous()))
        self._shapes = {name: tuple(weight.shape) for name, weight in self.named_parameters()}
        self._mark()
        if isinstance(args.activation_fn, nn.Module):
            self.activation_fn = args.activation_fn

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` comes here with its DTensors. One that has only this rank's shape hides the other ranks."""
        super().__setattr__(name, value)
        if self._ranks > 1 and name in self._names and is_dtensor(value) and value.shape == self._shapes[name]:
            warnings.warn(
                "these experts differ from rank to rank, but were sharded as if all ranks held the same: gradient "
                "norms and distributed checkpoints will miss the other ranks'. Call distribute_experts() first.",
                stacklevel=2,
            )

    def scale_grad(self, w: Tensor) -> Tensor:
        return scale_gradient(w, self.gradient_scale)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights again where they now lie, as is needed after `to_empty`."""
        for name in self._names:
            weight = getattr(self, name)
            args = dataclasses.replace(self.args, device=weight.device)
            if weight.shape != self._shapes[name]:  # a DTensor of all ranks' experts
                args.moe_expert_model_parallelism = False
            fill(weight, self._draw(name, args))

    def _pack(self, name: str, matrices: Tensor) -> Tensor:
        """A view of `matrices` [E, F, H] in the shape of the parameter."""
        return matrices.flatten(0, 1)

    def _unpack(self, name: str, weight: Tensor) -> Tensor:
        """The inverse of `_pack`."""
        return weight.view(self._experts, self._features, self._shapes[name][1])

    def _feature_dim(self, name: str) -> int:
        """The parameter's dimension that hidden sharding cuts."""
        return 0

    def _weights(self, x: Tensor, scale_gradients: bool = True) -> dict[str, Tensor]:
        """Each as [E, F, H], for the tokens `x`. They are read on every call: clients and FSDP swap the parameters."""
        weights = {}
        for name in self._names:
            weight = getattr(self, name)
            if type(weight) is not nn.Parameter or weight.shape != self._shapes[name]:
                check_tensor(name, weight := resolve_dtensor(weight), shape=self._shapes[name])
            if scale_gradients:
                weight = self.scale_grad(weight)
            if self._is_parallel and isinstance(x, Tensor):
                weight = in_precision_of(x.dtype, weight)
            weights[name] = self._unpack(name, weight)
        return weights

    def _projections(self, x: Tensor, scale_gradients: bool = True) -> tuple[Projection, Projection]:
        """(up, down)."""
        up, down = projections(**self._weights(x, scale_gradients))
        if not self.args.reuse_casts or self.args.precision is None or torch.compiler.is_compiling():
            return up, down
        stored = {name: getattr(self, name) for name in self._names}
        if hides_changes(self) or any(each.is_inference() for each in stored.values()):
            return up, down
        versions = [each._version for each in stored.values()]  # a DTensor's shard does not share its version
        if self._casts is None or self._casts[0] != versions:
            self._casts = versions, ReusedCasts()
        # Of the parameters themselves: `up` and `down` may be copies in another dtype, new in each call.
        first, second = projections(**{name: self._unpack(name, resolve_dtensor(w)) for name, w in stored.items()})
        casts = self._casts[1]((first.gate, first.weight, second.weight))
        gate, w_up, w_down = (
            CastWeight(weight, cast.scales) if isinstance(cast, CastWeight) else weight
            for weight, cast in zip((up.gate, up.weight, down.weight), casts)
        )
        return Projection(w_up, gate), Projection(w_down)

    def _activation(self) -> Any:
        """The submodule if there is one, since a client may have replaced it."""
        return self._modules.get("activation_fn", self.args.activation_fn)

    def _init_method(self, name: str) -> InitFn:
        return self.args.output_layer_init_method if name == "w2" else self.args.init_method

    def _draw(self, name: str, args: Arguments) -> Tensor:
        shape = (args.moe_num_experts, args.ffn_hidden_size, args.hidden_size)
        return self._pack(name, create_moe_expert_weights(args, *shape, self._init_method(name)))

    # torch loses a parameter's attributes when it copies it, moves it off `meta` or assigns it from a checkpoint.

    def _mark(self) -> None:
        for weight in self.parameters(recurse=False):
            if not mpu.is_moe_param(weight):
                mpu.set_expert_model_parallel_attributes(weight, self._is_parallel)
            if self._is_parallel:
                weight._expert_parallel_ranks = self._ranks  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _apply(self, *args: Any, **kwargs: Any) -> ExpertWeights:
        super()._apply(*args, **kwargs)
        self._casts = None
        self._mark()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._casts = None  # `dcp.load` writes into a state dict's DTensors, and no version shows it
        for key in (prefix + name for name in self._names):
            if self._ranks > 1 and type(destination.get(key)) is Tensor:
                destination[key] = destination[key].as_subclass(LocalShard)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in (prefix + name for name in self._names):
            if isinstance(state_dict.get(key), LocalShard):  # `assign` would make a parameter of that class
                state_dict[key] = state_dict[key].as_subclass(Tensor)
        # MegaBlocks' checkpoints and our first release's have nothing of the activation. It then keeps what it has.
        if (activation := self._modules.get("activation_fn")) is not None:
            own = activation.state_dict(prefix=f"{prefix}activation_fn.", keep_vars=True)
            if own.keys().isdisjoint(state_dict):
                state_dict.update(own)  # torch's copy, from which it loads the submodules next
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._mark()


def projections(w1: Tensor, w2: Tensor, v1: Tensor | None = None) -> tuple[Projection, Projection]:
    """(up, down) from weights in MegaBlocks' terms, each [E, F, H]."""
    return Projection(w1) if v1 is None else Projection(v1, w1), Projection(w2.mT)


def run_grouped(
    x: Tensor,
    counts: Tensor,
    activation_fn: Callable[[Tensor], Tensor],
    w1: Tensor,
    w2: Tensor,
    v1: Tensor | None = None,
) -> Tensor:
    """`grouped_experts` in MegaBlocks' terms."""
    check_tensor("w1", w1, shape=("E", "F", "H"))
    return run_projections(x, counts, activation_fn, *projections(w1, w2, v1))


def run_projections(
    x: Tensor, counts: Tensor, activation: Any, up: Projection, down: Projection, precision: str | None = None
) -> Tensor:
    experts, _, hidden = up.weight.shape
    check_tensor("x", x, shape=("R", hidden))
    counts = checked_integers("tokens_per_expert", counts, shape=(experts,))
    if counts.is_cpu and is_eager((counts,)):  # for the argument's own name in an error
        checked_sizes("tokens_per_expert", counts, x.shape[0])
    options: dict[str, Any] = {"w_gate": up.gate, "activation": activation, "gate": None, "precision": precision}
    return grouped_experts(x, counts, up.weight, down.weight, **options)
