"""Steers vLLM past kernels that need a download, or a compiler that the image lacks.

Python loads this at start-up, so it holds for scripts as for `vllm serve`. It only tells vLLM what
is absent and fills in settings that the user left open: vLLM chooses the alternative itself.
VLLM_IMAGES_FLASHINFER=1 leaves all of FlashInfer on, and 0 hides it.
"""

from __future__ import annotations

import os
import sys

from vllm_images_hooks import after, before, vllm_version, wrap

TYPE_CHECKING = False  # typing takes longer to import than Python takes to start
if TYPE_CHECKING:
    from typing import Any

# vLLM's own tests for parts of FlashInfer that it would otherwise choose.
ABSENT = (
    # Their build downloads headers and cubins.
    "has_flashinfer_cutedsl_moe_bf16",
    "has_flashinfer_trtllm_fused_moe",
    # Hundreds of CUTLASS sources to compile, where vLLM has kernels that are prebuilt.
    "has_flashinfer_cutlass_fused_moe",
    # Asks NVIDIA's server, and waits for it behind a firewall.
    "has_nvidia_artifactory",
)
# On data-centre Blackwell, attention and experts are downloads that vLLM takes without a test.
_DOWNLOADS_ON_MAJORS = (10, 11)
# Importing FlashInfer takes an engine over 2 s. This tells one that its model has no use for it.
_UNUSED = "_VLLM_IMAGES_FLASHINFER_UNUSED"
# The oldest release in which a forked Whisper was seen to start; in 0.10.2 it hangs.
_FORKS_SAFELY_FROM = (0, 19)


def install() -> None:
    setting = os.environ.get("VLLM_IMAGES_FLASHINFER")
    cuda_home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    after("vllm.engine.arg_utils", _wrap_engine_arguments)
    for name in ("vllm.envs", "vllm.config"):
        after(name, lambda module: __import__("vllm_images_keys").steady(module))
    if setting == "0" or (setting != "1" and not os.path.exists(f"{cuda_home}/bin/nvcc")):
        _hide_flashinfer()
    elif setting != "1":
        after("vllm.platforms.cuda", _hide_where_it_downloads)
        after("vllm.utils.flashinfer", _mark_absent)
        before("vllm.v1.worker.gpu_worker", _hide_if_unused)


def _hide_flashinfer() -> None:
    sys.modules.setdefault("flashinfer", None)  # type: ignore[arg-type]


def _hide_where_it_downloads(module: Any) -> None:
    try:
        major = module.CudaPlatform.get_device_capability().major
    except Exception:  # no GPU that vLLM can use, which it reports itself
        return
    if major in _DOWNLOADS_ON_MAJORS:
        _hide_flashinfer()


def _hide_if_unused() -> None:
    if os.environ.get(_UNUSED) == "1":
        _hide_flashinfer()
        if probes := sys.modules.get("vllm.utils.flashinfer"):
            probes.has_flashinfer.cache_clear()


def _mark_absent(module: Any) -> None:
    for name in ABSENT:
        if hasattr(module, name):
            setattr(module, name, lambda: False)


def _wrap_engine_arguments(module: Any) -> None:
    wrap(getattr(module, "EngineArgs", None), "create_engine_config", _create_with_defaults)


def _create_with_defaults(create: Any, arguments: Any, *others: Any, **named: Any) -> Any:
    _fill_defaults(arguments)
    # Here vLLM warns about each VLLM_ variable that is not its own.
    ours = {n: os.environ.pop(n) for n in list(os.environ) if n.startswith("VLLM_IMAGES_")}
    try:
        config = create(arguments, *others, **named)
    finally:
        os.environ.update(ours)
    _avoid_hanging_fork(config)
    os.environ[_UNUSED] = "1" if _is_ordinary(config) else "0"
    return config


def _fill_defaults(arguments: Any) -> None:
    if "flashinfer" in sys.modules and sys.modules["flashinfer"] is None:
        # Linear attention imports FlashInfer without asking whether it is there.
        more = getattr(arguments, "additional_config", None)
        if getattr(arguments, "gdn_prefill_backend", "") is None and isinstance(more, dict):
            arguments.additional_config = {"gdn_prefill_backend": "triton", **more}
    elif os.environ.get("VLLM_IMAGES_FLASHINFER") != "1":
        # Every model that is split over Hopper GPUs would wait for nvcc to build this.
        passes = getattr(getattr(arguments, "compilation_config", None), "pass_config", None)
        # Releases differ in what stands for "not chosen".
        if passes and not isinstance(getattr(passes, "fuse_allreduce_rms", False), bool):
            passes.fuse_allreduce_rms = False


def _avoid_hanging_fork(config: Any) -> None:
    """Whisper's engine deadlocks if it is forked, as a script's is. `vllm serve` spawns its own."""
    release = vllm_version() or _FORKS_SAFELY_FROM
    if release[:2] < _FORKS_SAFELY_FROM and config.model_config.is_encoder_decoder:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


def _is_ordinary(config: Any) -> bool:
    """Whether it is an unquantized dense text model, with nothing of FlashInfer's asked for."""
    try:
        model, parallel = config.model_config, config.parallel_config
        special = (
            *(model.is_moe, model.is_hybrid, model.has_inner_state, model.use_mla),
            *(model.is_multimodal_model, model.quantization, config.speculative_config),
            config.attention_config.backend,
            config.cache_config.cache_dtype != "auto",
            config.compilation_config.pass_config.fuse_allreduce_rms,
            os.environ.get("VLLM_USE_FLASHINFER_SAMPLER") != "0",
            os.environ.get("VLLM_ALLREDUCE_USE_FLASHINFER") != "0",
            # All ranks must agree, and Ray's do not get this process's variables.
            parallel.distributed_executor_backend not in ("uni", "mp"),
            parallel.data_parallel_size > 1,
        )
    except AttributeError:  # a release that names these otherwise
        return False
    return not any(special)
