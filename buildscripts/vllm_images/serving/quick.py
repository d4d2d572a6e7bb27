"""`--quick`: CUDA graphs without compilation."""

import json
import re
from typing import Any

from packaging.version import Version

from vllm_images.errors import BadInput
from vllm_images.serving.arguments import Arguments

_CONFIG = "--compilation-config"
_HAS_WHOLE_GRAPHS = Version("0.10.2")
_CALLS_IT_MODE = Version("0.11.1")
# These also capture steps that have prompts, by breaking the graph at each attention.
_HAS_BREAKABLE_GRAPHS = Version("0.35.0")
_HAS_SIZES_FOR_PROMPTS = Version("0.36.0")
# Such steps are few where one person is trying things out. The decoding steps keep all their sizes.
_SIZES_FOR_PROMPTS = [16, 32, 64, 128, 192, 256, 384, 512]


def without_compilation(arguments: Arguments, vllm: str | None) -> tuple[Arguments, dict[str, str]]:
    """The arguments and the variables. An image that does not name its vLLM counts as new."""
    version, given = Version(vllm) if vllm else _HAS_SIZES_FOR_PROMPTS, arguments.mapping(_CONFIG)
    if version < _HAS_WHOLE_GRAPHS:
        raise BadInput(
            f"vLLM {version} has no CUDA graphs without compilation, which --quick needs.",
            "Use `-- --enforce-eager`, which has neither, or a later vLLM.",
        )
    if clash := _clash(arguments, given):
        raise BadInput(f"--quick and {clash} both say how the model runs.", "Give one of them.")
    config: dict[str, Any] = {"mode" if version >= _CALLS_IT_MODE else "level": 0}
    env = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"} if version >= _HAS_BREAKABLE_GRAPHS else {}
    if not env:
        config["cudagraph_mode"] = "FULL_DECODE_ONLY"
    names = (*given, *(option.flag for option in arguments.options))
    if version >= _HAS_SIZES_FOR_PROMPTS and not any("capture" in name for name in names):
        config["prefill_cudagraph_capture_token_sizes"] = _SIZES_FOR_PROMPTS
    return arguments.with_value(_CONFIG, json.dumps(config | given, separators=(",", ":"))), env


def _clash(arguments: Arguments, given: dict[str, Any]) -> str | None:
    if arguments.switch("--enforce-eager"):
        return "--enforce-eager"
    for option in arguments.options:
        is_level = option.means(_CONFIG) and not option.keys and "".join(option.values).isdecimal()
        if is_level or re.fullmatch(r"-O\d", option.flag) or option.means("--optimization-level"):
            return option.spelling
    return next((f"{_CONFIG}.{key}" for key in ("mode", "level") if key in given), None)
