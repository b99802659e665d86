"""The products that read a packed weight. They are `grouped_gemm`'s, whose main loop unpacks through _packed.py."""

from .grouped_gemm import activated_matmul, activation_grad_matmul, matmul

__all__ = ["activated_matmul", "activation_grad_matmul", "matmul"]
