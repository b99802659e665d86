"""Adapters for other libraries. None of those libraries is imported until its adapter is used.

`torchtitan` subclasses that library's module, so it is there only after an import of its own.
"""

from . import aliases, megatron, peft, transformers

__all__ = ["aliases", "megatron", "peft", "transformers"]
