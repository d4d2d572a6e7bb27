"""The engine settings that the plugin needs, and the models that it refuses."""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

import torch

from . import resources
from .releases import REFUSAL, TESTED, version

logger = logging.getLogger("vllm.cpu")

# Each of these tunes vLLM for a GPU. A script that was written for one runs without them.
_REPLACED = {
    "enforce_eager": True,
    # Most CPUs have no fast arithmetic in 16 bits, and xgrammar's CPU kernel takes only this.
    "dtype": "float32",
    "lora_dtype": "auto",
    "kv_cache_dtype": "auto",
    "cpu_offload_gb": 0,
    "async_scheduling": False,
    "enable_expert_parallel": False,
    "enable_sleep_mode": False,
    "speculative_config": None,
}
# The matrices of a model that is small enough for a CPU gain nothing from more.
_MOST_THREADS = 16


@functools.cache
def replace_gpu_settings() -> None:
    """The model's configuration is the first thing that vLLM makes of its arguments."""
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_model_config

    @functools.wraps(create)
    def create_for_cpu(arguments: Any) -> Any:
        logger.info("VLLM_IMAGES_CPU=1: the model runs on the CPU, in float32, uncompiled.")
        if version() not in TESTED:
            logger.warning("The CPU plugin was tested only with vLLM %s.", ", ".join(TESTED))
        if arguments.speculative_config:
            logger.warning("Speculative decoding is off on the CPU.")
        for name, value in _REPLACED.items():
            if hasattr(arguments, name):
                setattr(arguments, name, value)
        model = create(arguments)
        _refuse_unsupported(model, max(arguments.data_parallel_size, envs.VLLM_DP_SIZE))
        return model

    EngineArgs.create_model_config = create_for_cpu


def _refuse_unsupported(model: Any, replicas: int) -> None:
    config = model.hf_text_config.to_dict()
    if model.quantization:
        # vLLM has by now renamed the method after its own kernels for CPUs, as in "ipex".
        stored = getattr(model.hf_config, "quantization_config", None) or {}
        reason = f"it is quantized ({stored.get('quant_method', model.quantization)})"
    elif model.is_hybrid or model.has_inner_state:
        reason = "it has Mamba or linear-attention layers"
    elif config.get("index_topk"):
        reason = "it has sparse attention"
    elif replicas > 1 and any(name.endswith("_experts") and config[name] for name in config):
        # vLLM 0.10 would skip the exchange between them, and give wrong answers.
        reason = "its replicas would share their experts"
    else:
        return
    raise ValueError(
        f"{model.model} {REFUSAL}: {reason}, and vLLM's code for that needs a GPU. "
        "Use a GPU, without --cpu or VLLM_IMAGES_CPU=1, or use another model."
    )


def ranks_on_this_node(parallel: Any) -> int:
    replicas = max(1, parallel.data_parallel_size_local)
    return int(getattr(parallel, "local_world_size", parallel.world_size) * replicas)


def share_cores(parallel: Any) -> None:
    """The workers read the variable. The user's own value wins."""
    cores = min(resources.cores(), torch.get_num_threads())
    threads = min(_MOST_THREADS, max(1, cores // ranks_on_this_node(parallel)))
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
