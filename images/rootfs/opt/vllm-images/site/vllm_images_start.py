"""Starts vLLM sooner. VLLM_IMAGES_FAST_START=0 turns all of it off.

Python loads this at start-up, so what does the work is imported only when vLLM needs it.
"""

from __future__ import annotations

import gc
import os
import sys

from vllm_images_hooks import after, vllm_version, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# High enough for no collection during the imports, yet finite, should it never be set back.
_OBJECTS_OF_THE_IMPORTS = 10_000_000


def install() -> None:
    if os.environ.get("VLLM_IMAGES_FAST_START") == "0":
        return
    after("vllm.model_executor.models.registry", _inspect_in_a_fork)
    after("vllm.v1.worker.gpu_worker", _shorten_worker)
    after("vllm.config.vllm", _capture_fewer_graphs)
    after("vllm.v1.cudagraph_dispatcher", _dispatch_to_fewer_graphs)
    after("vllm.compilation.compiler_interface", _share_equal_pieces)
    after("vllm.utils.jit_monitor", _monitor_only_what_is_used)
    if "_VLLM_IMAGES_TURNS" in os.environ:
        after("triton.runtime.jit", _take_turns_to_compile)
    if os.path.basename(sys.argv[0]) == "vllm" and sys.argv[1:2] == ["serve"]:
        _collect_after_imports()
        if "VLLM_WORKER_MULTIPROC_METHOD" not in os.environ:
            after("vllm.v1.engine.utils", _fork_the_engine)


def _inspect_in_a_fork(registry: Any) -> None:
    import vllm_images_forks

    if hasattr(registry, "_run_in_subprocess"):
        registry._run_in_subprocess = vllm_images_forks.forking(registry._run_in_subprocess)


def _fork_the_engine(module: Any) -> None:
    import vllm_images_forks

    vllm_images_forks.fork_engines()


def _collect_after_imports() -> None:
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_OF_THE_IMPORTS)

    def settle() -> None:
        if gc.get_threshold()[0] == _OBJECTS_OF_THE_IMPORTS:
            gc.freeze()
            gc.set_threshold(*usual)
            _note_reads("server")

    after(
        "vllm.engine.arg_utils",
        lambda module: _then(getattr(module, "EngineArgs", None), "create_engine_config", settle),
    )


def _shorten_worker(module: Any) -> None:
    worker = getattr(module, "Worker", None)
    if os.environ.get("VLLM_IMAGES_CPU") != "1":
        import vllm_images_worker

        vllm_images_worker.shorten(worker)
    _then(worker, "compile_or_warm_up_model", lambda: _note_reads("worker"))


def _capture_fewer_graphs(module: Any) -> None:
    import vllm_images_graphs

    wrap(module.VllmConfig, "_split_cudagraph_capture_sizes", vllm_images_graphs.with_fewer_sizes)


def _dispatch_to_fewer_graphs(module: Any) -> None:
    if vllm_version()[:2] == (0, 19):
        import vllm_images_graphs

        vllm_images_graphs.pad_prompts_further(module.CudagraphDispatcher)


def _share_equal_pieces(module: Any) -> None:
    if sys.modules["torch"].__version__.startswith("2.8."):
        import vllm_images_pieces

        vllm_images_pieces.share(getattr(module, "InductorStandaloneAdaptor", None))


def _monitor_only_what_is_used(monitor: Any) -> None:
    """vLLM would import TileLang for every model, to warn if it ever compiles."""
    wrap(monitor, "_setup_tilelang_jit_hook", lambda hook: "tilelang" in sys.modules and hook())


def _take_turns_to_compile(jit: Any) -> None:
    import vllm_images_precompile

    vllm_images_precompile.take_turns(jit)


def _note_reads(role: str) -> None:
    import vllm_images_reads

    vllm_images_reads.note(role)


def _then(owner: Any, name: str, afterwards: Callable[[], None]) -> None:
    def followed(method: Callable[..., Any], *others: Any, **named: Any) -> Any:
        result = method(*others, **named)
        afterwards()
        return result

    wrap(owner, name, followed)
