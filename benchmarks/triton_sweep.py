"""Other tiles for the Triton grouped GEMM, beside those of its table, on each product of a training step.

Every candidate is compiled in a process of its own, checked against the PyTorch reference, and timed. One that fails
is reported and left out. The sweep ends with the best rows for TILES in backend/triton/_plans.py, and with the time
of a whole step under the table and under those rows.

    python -m benchmarks.triton_sweep
    python -m benchmarks.triton_sweep --shapes 4096,2048,768,128,8 --formats --tiles "128, 128, 32, 4, 4"
"""

from __future__ import annotations

import argparse
import ast
import math
import multiprocessing
import multiprocessing.connection
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.runtime.cache import triton_key

from megablocks.backend import dispatch
from megablocks.backend.reference import grouped_gemm as dense_reference
from megablocks.backend.reference import packed_gemm as packed_reference
from megablocks.backend.triton import _plans, grouped_gemm
from megablocks.backend.triton._plans import Tiles
from scripts.check_triton import FORMATS, SWIGLU, compile_launch

from . import _timing
from ._contenders import dense_products, ours
from ._workload import Workload, normal, worst_row
from .training import TOLERANCE, parse_shape

# On Hopper the first five fill an SM, and two or three programs of the others share one.
CANDIDATES = [
    Tiles(128, 256, 64, 8, 4, descriptors=True, pieces=8),
    Tiles(128, 256, 64, 8, 4, pieces=8),
    Tiles(128, 256, 64, 8, 3, descriptors=True, pieces=8),
    Tiles(256, 128, 64, 8, 4, descriptors=True, pieces=8),
    Tiles(128, 128, 64, 8, 5, descriptors=True, pieces=2),
    Tiles(128, 128, 64, 4, 3, descriptors=True, pieces=8),
    Tiles(128, 128, 64, 4, 3, pieces=8),
    Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4, registers=128),
    Tiles(128, 128, 64, 8, 3, pieces=4, registers=128),
    Tiles(128, 128, 32, 4, 4, pieces=8),
    Tiles(64, 256, 32, 4, 5, descriptors=True, pieces=8),
    Tiles(128, 64, 64, 4, 3, descriptors=True, pieces=2),
]
# The more rows a tile has, the less often a weight is unpacked.
PACKED_CANDIDATES = [
    Tiles(256, 128, 64, 8, 3, descriptors=True, pieces=8),
    Tiles(256, 64, 64, 8, 2, pieces=4, registers=128),
    Tiles(256, 64, 64, 4, 2, pieces=8),
    Tiles(128, 128, 64, 4, 3, pieces=8),
    Tiles(128, 128, 32, 8, 4, pieces=4),
]
PROCESSES = 15
COMPILE_SECONDS = 30  # after the last process has started

Product = Callable[[], Sequence[Tensor]]


class Result(NamedTuple):
    """Of one product, on one shape and in one format."""

    entry: str  # of the table
    table: Tiles
    times: dict[Tiles, float]  # over cuBLAS's, of the candidates that are sound
    faults: dict[Tiles, str]  # of the others
    share: float  # of the dense bound


def operands(work: Workload, format: str | None) -> dict[str, Any]:
    _, _, features, experts, top_k = work.shape
    ids, order = work.expert_ids.flatten().sort(stable=True)
    store = FORMATS[format] if format else lambda weight: weight
    return {
        "x": work.x.detach(),
        "grad": work.grad,
        "w_up": store(work.w_up.detach()),
        "w_down": store(work.w_down.detach()),
        "offsets": torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device), out_int32=True),
        "gather": (order // top_k).int(),
        "row_weights": work.expert_weights.detach().flatten()[order],
        "preact": normal(work.shape.rows, 2 * features),
        "activated": normal(work.shape.rows, features),
    }


def products(gemm: ModuleType, tensors: Mapping[str, Any]) -> dict[str, Product]:
    """Under the names of the dense bound's. Each returns its results."""
    t = SimpleNamespace(**tensors)
    fused = {"gather": t.gather, "activation": SWIGLU}

    def up() -> Sequence[Tensor]:
        outs = torch.empty_like(t.preact), torch.empty_like(t.activated)
        gemm.activated_matmul(t.x, [t.w_up], t.offsets, *outs, bias=None, **fused)
        return outs

    def to_hidden(rows: Tensor, weight: Any) -> Sequence[Tensor]:
        out = rows.new_empty(len(rows), weight.shape[1])
        gemm.matmul(rows, [weight], t.offsets, out)
        return [out]

    def grad_preact() -> Sequence[Tensor]:
        return gemm.activation_grad_matmul(t.grad, t.w_down.mT, t.offsets, t.preact, t.row_weights, **fused)[:2]

    def grad_weight(tokens: Tensor, rows: Tensor, weight: Tensor) -> Sequence[Tensor]:
        out = torch.empty_like(weight)
        gemm.weight_grad_matmul(tokens, rows, t.offsets, [out], gather=t.gather)
        return [out]

    found = {
        "up": up,
        "down": partial(to_hidden, t.activated, t.w_down),
        "grad preact": grad_preact,
        "grad x": partial(to_hidden, t.preact, t.w_up.mT),
    }
    if isinstance(t.w_up, Tensor):
        found["grad w_down"] = partial(grad_weight, t.grad, t.activated, t.w_down)
        found["grad w_up"] = partial(grad_weight, t.x, t.preact, t.w_up.mT)
    return found


def with_tiles(tiles: Tiles, product: Product) -> Sequence[Tensor]:
    """Without `mock.patch`, whose time on the host would count."""
    choose, _plans.choose = _plans.choose, lambda _: tiles
    try:
        return product()
    finally:
        _plans.choose = choose


def describe(product: Product) -> _plans.Product:
    """Found without a launch, by stopping the product when it asks for its tiles."""
    with mock.patch.object(_plans, "choose", side_effect=InterruptedError) as spy, suppress(InterruptedError):
        product()
    return spy.call_args.args[0]


def compile_all(launches: Mapping[Any, Callable[[], Any]], device: torch.device) -> dict[Any, bool]:
    """Fills Triton's cache on disk, and says which launches compiled. The launches are on the meta device."""
    driver, card = triton.runtime.driver.active, _plans.architecture(device)
    target = driver.get_current_target()
    triton_key()  # or each process would hash Triton's library

    def compile_one(launch: Callable[[], Any]) -> None:
        kernel = compile_launch(card, launch, target)
        driver.launcher_cls(kernel.src, kernel.metadata)  # a C module, which takes as long

    processes: dict[Any, Any] = {}
    for key, launch in launches.items():
        running = [process.sentinel for process in processes.values() if process.is_alive()]
        if len(running) >= min(PROCESSES, os.cpu_count() or 1):
            multiprocessing.connection.wait(running, COMPILE_SECONDS)
        processes[key] = multiprocessing.get_context("fork").Process(target=compile_one, args=[launch])
        processes[key].start()
    deadline = time.monotonic() + COMPILE_SECONDS
    for process in processes.values():
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    return {key: process.exitcode == 0 for key, process in processes.items()}


def fault(product: Product, expected: Sequence[Tensor]) -> str | None:
    try:
        results = product()
    except triton.OutOfResources as error:
        return f"too much {error.name}"
    error = max(worst_row(result.float(), wanted) for result, wanted in zip(results, expected))
    for result in results:
        result.fill_(torch.nan)  # the next candidate gets the same memory
    return None if error <= TOLERANCE else f"WRONG by {error:.2g}"


def measure(
    work: Workload, format: str | None, candidates: Sequence[Tiles], rounds: int, compiled: dict[Any, bool]
) -> dict[str, Result]:
    """`compiled` remembers each format, product and tile from one shape to the next."""
    tensors, bound = operands(work, format), dense_products(work)
    actual = products(grouped_gemm, tensors)
    expected = products(packed_reference if format else dense_reference, tensors)
    abstract = products(grouped_gemm, {name: tensor.to("meta") for name, tensor in tensors.items()})
    described = {name: describe(product) for name, product in actual.items()}
    tried = {}
    for name, product in described.items():
        cuts = format or product.kernel == "activation_grad"
        tried[name] = dict.fromkeys(
            [_plans.choose(product), *(t if cuts else t._replace(pieces=1) for t in candidates)]
        )
    launches = {(format, name, t): partial(with_tiles, t, abstract[name]) for name in tried for t in tried[name]}
    compiled.update(compile_all({key: launches[key] for key in launches if key not in compiled}, work.x.device))

    results, cublas = {}, _timing.take_turns(bound, rounds=1, calls=2)
    for name, product in actual.items():
        calls, wanted = {tiles: partial(with_tiles, tiles, product) for tiles in tried[name]}, expected[name]()
        found = {t: fault(call, wanted) if compiled[format, name, t] else "no compile" for t, call in calls.items()}
        faults = {tiles: text for tiles, text in found.items() if text}
        sound: dict[Any, Any] = {tiles: call for tiles, call in calls.items() if tiles not in faults}
        seconds: dict[Any, float] = _timing.take_turns({**sound, "cuBLAS": bound[name]}, rounds=rounds, calls=3)
        times, share = {t: seconds[t] / seconds["cuBLAS"] for t in sound}, cublas[name] / sum(cublas.values())
        results[name] = Result(_plans.entry(described[name]), _plans.choose(described[name]), times, faults, share)
    return results


def best_rows(results: Sequence[Result]) -> dict[str, Tiles]:
    """For each entry, the tiles that add least to the steps, each over its bound. One fault rules a tile out."""
    rows = {}
    for entry in dict.fromkeys(result.entry for result in results):
        served = [result for result in results if result.entry == entry]
        costs = {t: sum(r.share * r.times.get(t, math.inf) for r in served) for t in served[0].times}
        if min(costs.values(), default=math.inf) < math.inf:
            rows[entry] = min(costs, key=costs.__getitem__)
    return rows


def source(tiles: Tiles) -> str:
    """As the table spells it."""
    defaults = Tiles._field_defaults
    named = [f"{name}={getattr(tiles, name)}" for name in defaults if getattr(tiles, name) != defaults[name]]
    return f"Tiles({', '.join([*map(str, tiles[: -len(defaults)]), *named])})"


def print_results(title: str, results: Mapping[str, Result]) -> None:
    """A row for each tile. Those that differ only in their pieces share one."""
    cells: dict[Tiles, dict[str, list[str]]] = {}
    for name, result in results.items():
        for tiles, text in {**{t: f"{ratio:.2f}" for t, ratio in result.times.items()}, **result.faults}.items():
            text = "*" * (tiles == result.table) + text + (f"/{tiles.pieces}" if name == "grad preact" else "")
            cells.setdefault(tiles._replace(pieces=1), {}).setdefault(name, []).append(text)
    rows = [
        [" ".join(str(int(value)) for value in tiles[:6] + tiles[7:] if value is not None)]
        + [" ".join(row.get(name, "-")) for name in results]
        for tiles, row in cells.items()
    ]
    _timing.print_table(["tiles", *results], rows, title=title)


def step_ratios(work: Workload, rows: Mapping[str, Tiles], rounds: int) -> list[float]:
    """A whole step over the dense bound: with the table, and with `rows` in it."""
    step, bound = ours(work).step, dense_products(work).values()

    def with_rows() -> None:
        with mock.patch.dict(_plans.TILES[_plans.architecture(work.x.device)], rows):
            step()

    with dispatch.force("triton"):
        contenders = {"table": step, "rows": with_rows, "bound": lambda: [product() for product in bound]}
        seconds = _timing.take_turns(contenders, rounds=rounds)
    return [seconds[name] / seconds["bound"] for name in ("table", "rows")]


def sweep(arguments: argparse.Namespace) -> None:
    compiled: dict[Any, bool] = {}
    results: list[Result] = []
    print("Times over cuBLAS's. Tiles: rows, columns, step, warps, stages, descriptors and any limit on registers.")
    print("* marks the table's tiles, and /N is their pieces.")
    runs = [(shape, None) for shape in arguments.shapes] + [(arguments.shapes[0], f) for f in arguments.formats]
    for (name, shape), format in runs:
        start, work = time.monotonic(), Workload(shape)
        candidates = arguments.tiles or (PACKED_CANDIDATES if format else CANDIDATES)
        found = measure(work, format, candidates, arguments.rounds, compiled)
        print_results(f"{name}, {format or 'bfloat16'} ({time.monotonic() - start:.0f} s)", found)
        results += found.values()

    rows, card = best_rows(results), _plans.architecture(work.x.device)
    print(f'\nFor TILES["{card}"]:')
    for entry, tiles in {**_plans.TILES[card], **rows}.items():
        print(f'        "{entry}": {source(tiles)},' + ("" if entry in rows else "  # not timed"), flush=True)
    steps = [[name, *step_ratios(Workload(shape), rows, 6)] for name, shape in arguments.shapes]
    _timing.print_table(["", "table", "these rows"], steps, title="A step over the dense bound")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=list(map(parse_shape, ["olmoe", "fine", "mixtral"])))
    add("--formats", nargs="*", choices=FORMATS, default=["mxfp4", "fp8"], help="packed ones, on the first shape")
    add("--tiles", nargs="+", type=lambda text: Tiles(*ast.literal_eval(text)), help=", ".join(Tiles._fields))
    add("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    _timing.print_environment("triton")
    sweep(arguments)


if __name__ == "__main__":
    main()
