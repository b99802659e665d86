"""Prints what `python -m megablocks` does, and fails unless the compiled library runs on a GPU of this machine."""

import torch

from megablocks.__main__ import main as report
from megablocks.backend import dispatch


def main() -> None:
    report()
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device.")
    if reason := dispatch.why_not_cuda(torch.device("cuda")):
        raise SystemExit(f"The compiled library does not run. {reason}")


if __name__ == "__main__":
    main()
