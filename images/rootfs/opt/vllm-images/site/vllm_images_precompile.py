"""Usage: python -m vllm_images_precompile CAPABILITY LIST GROUP MARK

Fills Triton's cache with a group of kernels, without a GPU. Triton's own key decides whether vLLM
finds one there, so a list that is out of date only wastes this work.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import json
import os
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vllm_images_hooks import wrap

_ELEMENTS = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "u1": "bool",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "u64": "uint64",
}


def take_turns(jit: Any) -> None:
    """A process that wants a kernel which another is compiling waits, and then finds it cached."""

    def in_turn(compile_kernel: Any, kernel: Any, key: str, *others: Any, **named: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                turns = stack.enter_context(open(os.environ["_VLLM_IMAGES_TURNS"], "r+b"))
                fcntl.lockf(turns, fcntl.LOCK_EX, 1, zlib.crc32(f"{kernel.__name__}{key}".encode()))
            return compile_kernel(kernel, key, *others, **named)

    wrap(jit.JITFunction, "_do_compile", in_turn)


def compile_kernels(kernels: list[dict[str, Any]], capability: int) -> None:
    import torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction, MockTensor

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )

    def argument(value: Any) -> Any:
        is_pointer = isinstance(value, str) and value.startswith("*")
        return MockTensor(getattr(torch, _ELEMENTS[value[1:]])) if is_pointer else value

    for kernel in kernels:
        module, _, name = kernel["name"].rpartition(".")
        function = getattr(importlib.import_module(module), name)
        while not isinstance(function, JITFunction):  # heuristics, whose choices the list has
            function = function.fn
        function.warmup(*map(argument, kernel["arguments"]), grid=(1,), **kernel["options"])


if __name__ == "__main__":
    capability, file, group, mark = sys.argv[1:]
    gc.disable()  # it would slow the imports
    compile_kernels(json.loads(Path(file).read_bytes())[group], int(capability))
    Path(mark).touch()
    os._exit(0)
