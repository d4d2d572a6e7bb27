"""Safe defaults for vLLM, however the image is started.

Python loads this file at start-up. A guard is imported only with the module that it guards, and a
module that this release of vLLM lacks is never imported.
"""

from __future__ import annotations

import sys

from vllm_images_hooks import after, vllm_version

TYPE_CHECKING = False  # typing takes longer to import than Python takes to start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Each guard, and the modules that it is applied to.
_GUARDS = {
    "server.set_defaults": (
        "vllm.entrypoints.openai.cli_args",
        "vllm.entrypoints.common.cli_args",
    ),
    "server.guard_routes": ("vllm.entrypoints.launcher", "vllm.entrypoints.launchers.launcher"),
    "server.reserve_port": (
        "vllm.entrypoints.openai.api_server",
        "vllm.entrypoints.launchers.launcher",
    ),
    "permissions.record": ("vllm.config",),
    "remote_code.guard": ("transformers.dynamic_module_utils",),
    "decoders.guard_prompt_embeds": (
        "vllm.entrypoints.openai.serving_engine",
        "vllm.entrypoints.renderer",
    ),
    "decoders.guard_image_embeds": ("vllm.multimodal.image",),
    "decoders.guard_video": ("vllm.multimodal.video",),
    "media_urls.guard_connection": ("vllm.connections",),
    "media_urls.guard_batch": ("vllm.entrypoints.openai.run_batch",),
    "media_urls.guard_library": (
        "mistral_common.audio",
        "mistral_common.image",
        "mistral_common.multimodal",
        "mistral_common.tokens.tokenizers.audio",
        "transformers.audio_utils",
        "transformers.image_utils",
        "transformers.video_utils",
    ),
    "sockets.default_to_loopback": ("vllm.engine.arg_utils",),
    "sockets.confine_stores": ("vllm.distributed.utils",),
    "sockets.confine_groups": ("vllm.distributed.utils", "vllm.distributed.parallel_state"),
}


def install() -> None:
    for guard, modules in _GUARDS.items():
        for module in modules:
            after(module, _lazily(*guard.split(".")))


def _lazily(file: str, function: str) -> Callable[[Any], None]:
    def apply(module: Any) -> None:
        getattr(__import__(f"{__name__}.{file}", fromlist=[function]), function)(module)

    return apply


def note(message: str) -> None:
    print(f"vllm-images: {message}", file=sys.stderr, flush=True)


def vllm_is_older_than(*release: int) -> bool:
    """A vLLM that does not know its version counts as old, so that it is guarded."""
    return tuple(part for part in vllm_version()[:3] if isinstance(part, int)) < release


def is_called_by_vllm() -> bool:
    """A user's own calls to a library that vLLM also uses are left as they are."""
    import traceback

    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("vllm.") for name in callers)


def bad_request(message: str) -> Exception:
    """vLLM answers with status 400 and this message. Later releases hide a plain ValueError's."""
    kind: type[Exception]
    kind = getattr(sys.modules.get("vllm.exceptions"), "VLLMValidationError", ValueError)
    return kind(message)


class PatchedModule:
    """Takes a library's place in the one module that imported it, with some names replaced."""

    def __init__(self, library: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _library=library)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_library"], name)
