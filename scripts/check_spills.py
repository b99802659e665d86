"""Fails when ptxas spilled registers in a GEMM or decoding kernel, serialised wgmma, or made the grouped GEMM's main
loop divergent. Compiles what `make lib` has not left for this nvcc, and disassembles with the tools that Triton ships.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from scripts.build_library import ROOT, compile_units, cuda_version, find_nvcc, performance_losses, units


def faults(log: str) -> Iterator[str]:
    """The faults in the output of `ptxas -v`. Spills on Blackwell are none: no kernel is tuned for it."""
    tuned = "".join(part for part in log.split("Compiling entry function") if not re.match(r" \S+ for 'sm_1\d\d", part))
    for function, report in re.findall(r"Function properties for (\S+)\n\s*(.*)", tuned):
        if re.search(r"\b[1-9]\d* bytes spill", report):
            yield f"{function}: {report}"
    yield from performance_losses(log)


def divergent_loops(sass: str) -> Iterator[str]:
    """One branch on the lane can move the main loop's state to ordinary registers, which costs up to 3%.

    Each wgmma must then fetch its descriptors from there, with R2UR.
    """
    for function in sass.split("Function : ")[1:]:
        if any("R2UR" in stage for stage in re.findall(r"HGMMA.*?gsb0", function, re.DOTALL)):
            yield f"{function.split()[0]}: the main loop is not in uniform registers"


def disassemble(path: Path) -> str:
    from triton import knobs

    tool = Path(knobs.nvidia.cuobjdump.path)
    environment = {**os.environ, "NVDISASM_PATH": str(tool.parent)}
    return subprocess.run([tool, "-sass", path], env=environment, check=True, capture_output=True, text=True).stdout


def main() -> None:
    nvcc = find_nvcc()
    if nvcc is None:
        raise SystemExit("This check needs nvcc.")
    cuda = cuda_version(nvcc)
    checked = [
        unit
        for unit in units(cuda)
        if unit.source.startswith(("csrc/grouped_gemm/", "csrc/decode/", "csrc/packed/", "csrc/fp8/"))
    ]
    compile_units(nvcc, checked)
    log = "\n".join((ROOT / unit.output(".log")).read_text() for unit in checked)
    sass = "\n".join(disassemble(ROOT / unit.output(".o")) for unit in checked if "grouped_gemm" in unit.source)
    if "HGMMA" not in sass:
        raise SystemExit("The disassembly of the Hopper GEMM has no wgmma.")
    if found := [*faults(log), *divergent_loops(sass)]:
        raise SystemExit("\n".join(found))
    kernels = log.count("Compiling entry function")
    print(f"nvcc {cuda[0]}.{cuda[1]}, {kernels} kernels: no spills up to sm_90, no serialised wgmma, no divergent loop")


if __name__ == "__main__":
    main()
