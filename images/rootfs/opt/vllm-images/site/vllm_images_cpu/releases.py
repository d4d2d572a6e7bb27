"""Which releases of vLLM the plugin fits. This reads vLLM's files, and does not import it."""

from __future__ import annotations

import ast
import enum
import importlib.util
from importlib import metadata
from pathlib import Path

TESTED = ("0.10.2", "0.19.1", "0.35.0", "0.36.0")
REFUSAL = "cannot run on the CPU"  # said of a release, and of a model
_ATTENTION = "cpu_attention_with_kv_cache"


class Interface(enum.Enum):
    """The forms that vLLM's CPU platform has had, each named for a release that has it."""

    V0_10 = "attention is a Python class that needs Intel's extension"
    V0_19 = "attention is an operator, and the model runner is the GPU's"
    V0_35 = "a model runner of its own, which keeps its state with operators"


class UnsupportedRelease(RuntimeError):
    pass


def version() -> str:
    return metadata.version("vllm").partition("+")[0]


def interface() -> Interface:
    spec = importlib.util.find_spec("vllm")
    folder = Path(spec.origin if spec and spec.origin else "").parent

    def source(name: str) -> str:
        return (folder / name).read_text("utf-8") if (folder / name).exists() else ""

    if source("v1/worker/cpu/standalone_model_runner.py"):
        if _arguments_of_attention(source("_cpu_ops.py")) == 18:
            return Interface.V0_35
    elif "_dummy_run" in source("v1/worker/cpu_model_runner.py"):
        if _arguments_of_attention(source("_custom_ops.py")) == 15:
            return Interface.V0_19
        backend = source("v1/attention/backends/cpu_attn.py")
        if "class TorchSDPABackend" in backend and "layer_names: list[str]" in backend:
            return Interface.V0_10
    raise UnsupportedRelease(
        f"vLLM {version()} {REFUSAL}: its CPU platform calls other operators than the plugin "
        f"of VLLM_IMAGES_CPU=1 supplies. Use a GPU, or one of vLLM {', '.join(TESTED)}."
    )


def _arguments_of_attention(source: str) -> int:
    """How many arguments vLLM gives its attention operator, which is 0 if it has none."""
    _, found, rest = source.partition(f"torch.ops._C.{_ATTENTION}(")
    if not found:
        return 0
    call = ast.parse(f"f({rest.partition(')')[0]})", mode="eval").body
    return len(call.args) if isinstance(call, ast.Call) else 0
