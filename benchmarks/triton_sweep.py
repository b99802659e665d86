"""Other tiles for the Triton grouped GEMM, beside those of its table, on each of a training step's six products.

Every candidate is compiled in a process of its own, checked against the PyTorch reference, and timed. One that fails
is reported and left out. The table is in backend/triton/_plans.py.

    python -m benchmarks.triton_sweep
    python -m benchmarks.triton_sweep --shapes 4096,2048,768,128,8 --tiles "128, 128, 32, 4, 4" "64, 256, 32, 4, 4"
"""

from __future__ import annotations

import argparse
import ast
import multiprocessing
import multiprocessing.connection
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

from megablocks.backend.reference import grouped_gemm as reference
from megablocks.backend.triton import _plans, grouped_gemm
from megablocks.backend.triton._plans import Tiles
from scripts.check_triton import SWIGLU, compile_launch

from . import _timing
from ._contenders import dense_products
from ._workload import Workload, normal, worst_row
from .training import TOLERANCE, parse_shape

CANDIDATES = [
    Tiles(128, 256, 64, 8, 4, descriptors=True, pieces=8),
    Tiles(128, 256, 64, 8, 4, pieces=8),
    Tiles(128, 256, 64, 8, 3, descriptors=True, pieces=4),
    Tiles(256, 128, 64, 8, 4, descriptors=True, pieces=4),
    Tiles(128, 128, 64, 4, 3, descriptors=True, pieces=4),
    Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4, registers=128),
    Tiles(128, 128, 64, 8, 3, pieces=4, registers=128),
]
PROCESSES = 14


def operands(work: Workload) -> dict[str, Tensor]:
    _, _, features, experts, top_k = work.shape
    ids, order = work.expert_ids.flatten().sort(stable=True)
    return {
        **{name: getattr(work, name).detach() for name in ("x", "grad", "w_up", "w_down")},
        "offsets": torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device), out_int32=True),
        "gather": (order // top_k).int(),
        "row_weights": work.expert_weights.detach().flatten()[order],
        "preact": normal(work.shape.rows, 2 * features),
        "activated": normal(work.shape.rows, features),
    }


def products(gemm: ModuleType, tensors: Mapping[str, Tensor]) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """Under the names of the dense bound's. Each returns its results."""
    t = SimpleNamespace(**tensors)
    fused = {"gather": t.gather, "activation": SWIGLU}

    def up() -> Sequence[Tensor]:
        outs = torch.empty_like(t.preact), torch.empty_like(t.activated)
        gemm.activated_matmul(t.x, [t.w_up], t.offsets, *outs, bias=None, **fused)
        return outs

    def to_hidden(rows: Tensor, weight: Tensor) -> Sequence[Tensor]:
        out = rows.new_empty(len(rows), weight.shape[1])
        gemm.matmul(rows, [weight], t.offsets, out)
        return [out]

    def grad_preact() -> Sequence[Tensor]:
        return gemm.activation_grad_matmul(t.grad, t.w_down.mT, t.offsets, t.preact, t.row_weights, **fused)[:2]

    def grad_weight(tokens: Tensor, rows: Tensor, weight: Tensor) -> Sequence[Tensor]:
        out = torch.empty_like(weight)
        gemm.weight_grad_matmul(tokens, rows, t.offsets, [out], gather=t.gather)
        return [out]

    return {
        "up": up,
        "down": partial(to_hidden, t.activated, t.w_down),
        "grad preact": grad_preact,
        "grad w_down": partial(grad_weight, t.grad, t.activated, t.w_down),
        "grad x": partial(to_hidden, t.preact, t.w_up.mT),
        "grad w_up": partial(grad_weight, t.x, t.preact, t.w_up.mT),
    }


def with_tiles(tiles: Tiles, product: Callable[[], Any]) -> Any:
    choose, _plans.choose = _plans.choose, lambda _: tiles
    try:
        return product()
    finally:
        _plans.choose = choose


def table_choice(product: Callable[[], Any]) -> Tiles:
    """Found without a launch, by stopping the product when it has chosen."""
    with mock.patch.object(_plans, "choose", side_effect=InterruptedError) as spy, suppress(InterruptedError):
        product()
    return _plans.choose(*spy.call_args.args)


def compile_all(launches: Mapping[Any, Callable[[], Any]], device: torch.device) -> dict[Any, bool]:
    """Fills Triton's cache on disk, and says which launches compiled. The launches are on the meta device."""
    driver, card = triton.runtime.driver.active, _plans.architecture(device)
    target = driver.get_current_target()

    def compile_one(launch: Callable[[], Any]) -> None:
        kernel = compile_launch(card, launch, target)
        driver.launcher_cls(kernel.src, kernel.metadata)  # a C module, which takes as long

    processes: dict[Any, Any] = {}
    for key, launch in launches.items():
        running = [process.sentinel for process in processes.values() if process.is_alive()]
        if len(running) >= min(PROCESSES, os.cpu_count() or 1):
            multiprocessing.connection.wait(running)
        processes[key] = multiprocessing.get_context("fork").Process(target=compile_one, args=[launch])
        processes[key].start()
    for process in processes.values():
        process.join()
    return {key: process.exitcode == 0 for key, process in processes.items()}


def fault(product: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor]) -> str | None:
    try:
        results = product()
    except triton.OutOfResources as error:
        return f"too much {error.name}"
    error = max(worst_row(result.float(), wanted) for result, wanted in zip(results, expected))
    for result in results:
        result.fill_(torch.nan)  # the next candidate gets the same memory
    return None if error <= TOLERANCE else f"WRONG by {error:.2g}"


def measure(work: Workload, candidates: Sequence[Tiles], rounds: int, compiled: dict[Any, bool]) -> list[list[Any]]:
    """A row for each product and tile: microseconds, their ratio to cuBLAS's, and remarks. Then two of totals.

    `compiled` remembers each product and tile from one shape to the next.
    """
    tensors, bound = operands(work), dense_products(work)
    ours, expected = products(grouped_gemm, tensors), products(reference, tensors)
    abstract = products(grouped_gemm, {name: torch.empty_like(t, device="meta") for name, t in tensors.items()})
    table = {name: table_choice(product) for name, product in ours.items()}
    tried = {
        name: dict.fromkeys([table[name], *(t if name == "grad preact" else t._replace(pieces=1) for t in candidates)])
        for name in ours
    }
    launches = {(name, tiles): partial(with_tiles, tiles, abstract[name]) for name in ours for tiles in tried[name]}
    compiled.update(compile_all({key: launches[key] for key in launches if key not in compiled}, work.x.device))

    rows, totals = [], dict.fromkeys(["table", "best", "cuBLAS"], 0.0)
    for name, product in ours.items():
        calls, wanted = {tiles: partial(with_tiles, tiles, product) for tiles in tried[name]}, expected[name]()
        faults = {t: fault(call, wanted) if compiled[name, t] else "did not compile" for t, call in calls.items()}
        sound: dict[Any, Any] = {tiles: call for tiles, call in calls.items() if not faults[tiles]}
        times: dict[Any, float] = _timing.take_turns({**sound, "cuBLAS": bound[name]}, rounds=rounds, calls=3)
        marked = {"table": table[name], "best": min(sound, key=times.__getitem__, default=None)}
        for tiles in sorted(calls, key=lambda tiles: times.get(tiles, torch.inf)):
            seconds = times.get(tiles, torch.nan)
            remarks = [label for label in marked if marked[label] == tiles] + [faults[tiles] or ""]
            rows.append([name, str(tuple(tiles)), 1e6 * seconds, seconds / times["cuBLAS"], " ".join(remarks).strip()])
        for label, key in {**marked, "cuBLAS": "cuBLAS"}.items():
            totals[label] += times.get(key, torch.nan)
    return rows + [["all six", "", 1e6 * totals[k], totals[k] / totals["cuBLAS"], k] for k in ("table", "best")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=list(map(parse_shape, ["olmoe", "fine", "mixtral"])))
    fields = ", ".join(Tiles._fields)
    add("--tiles", nargs="+", type=lambda text: Tiles(*ast.literal_eval(text)), default=CANDIDATES, help=fields)
    add("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    _timing.print_environment("triton")
    compiled: dict[Any, bool] = {}
    for name, shape in arguments.shapes:
        rows = measure(Workload(shape), arguments.tiles, arguments.rounds, compiled)
        _timing.print_table(["product", fields, "us", "over cuBLAS", ""], rows, title=f"{name}: {tuple(shape)}")


if __name__ == "__main__":
    main()
