"""Takes work that has no effect out of Triton's interpreter. It is most of the time of a kernel made of functions."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up():
    # It tests each integer operation for overflow, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language at each call of a function, although a patch lasts until the launch ends.
    patch_once, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch_once.cache_clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
