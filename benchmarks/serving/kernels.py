"""Records the Triton kernels that vLLM compiles for every model, for the image to compile ahead.

Run it inside a new vLLM's image, on a GPU, with an empty compile cache.
"""

import argparse
import ast
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.serving import models

_LISTS = Path(__file__).parents[2] / "images/rootfs/opt/vllm-images/kernels"
_SECONDS_OF_A_SLOW_KERNEL = 5
# Triton adds these to every call.
_NOT_OPTIONS = ("debug", "instrumentation_mode")


def call_with(name: str, key: str) -> dict[str, Any] | None:
    """A call that has Triton's `key`, or None if JSON cannot hold its arguments."""
    parts = re.fullmatch(r"(\[.*\])(\{.*\})", key)
    assert parts, key
    try:
        arguments, options = map(ast.literal_eval, parts.groups())
    except ValueError:
        return None
    kept = {option: value for option, value in options.items() if option not in _NOT_OPTIONS}
    return {"name": name, "arguments": [_example(*one) for one in arguments], "options": kept}


def _example(kind: str, detail: Any) -> Any:
    """Of a number, Triton keeps only the type and whether it is a multiple of 16."""
    if kind == "constexpr":
        return detail
    if kind.startswith("*"):
        return kind
    return {"i32": 16, "i64": 1 << 32, "fp32": 0.5}[kind] + (detail != "D")


def write_list(kernels: Iterable[tuple[str, str, float]], file: Path) -> None:
    """Each has its name, its key and the seconds that it took. A slow one gets a core to itself."""
    groups: dict[str, list[str]] = {}
    for name, key, seconds in sorted(kernels, key=lambda one: one[2] < _SECONDS_OF_A_SLOW_KERNEL):
        group = "others" if seconds < _SECONDS_OF_A_SLOW_KERNEL else name.rpartition(".")[2]
        if call := call_with(name, key):
            groups.setdefault(group.strip("_"), []).append(json.dumps(call))
    texts = (f'"{group}": [\n' + ",\n".join(calls) + "\n]" for group, calls in groups.items())
    file.write_text("{\n" + ",\n".join(texts) + "\n}\n")


def record() -> list[tuple[str, str, float]]:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_BREAKABLE_CUDAGRAPH="1")
    from triton import knobs
    from vllm import LLM

    asked, seconds = [], []
    knobs.runtime.jit_cache_hook = lambda key, fn, **_: asked.append(
        (f"{fn.module}.{fn.name}", key)
    )
    knobs.compilation.listener = lambda times, **_: seconds.append(times.total / 1e6)
    with tempfile.TemporaryDirectory() as scratch:
        models.write_config("qwen3", 1, folder := Path(scratch, "model"))
        share = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 28}
        LLM(str(folder), load_format="dummy", max_model_len=4096, **share)
    return [(*kernel, taken) for kernel, taken in zip(asked, seconds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=_LISTS)
    folder, kernels = parser.parse_args().folder, record()
    from vllm import __version__

    write_list(kernels, folder / f"vllm-{__version__}.json")


if __name__ == "__main__":
    main()
