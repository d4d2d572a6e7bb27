"""The platform: vLLM's own for CPUs, steered to the paths that need no compiled kernel."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
from typing import Any

import torch

from . import releases, resources, settings
from .releases import Interface

INTERFACE = releases.interface()  # first, so that an unfit release fails with its message

from vllm.platforms.cpu import CpuPlatform  # noqa: E402
from vllm.platforms.interface import CpuArchEnum  # noqa: E402

_OMP_PAUSE_HARD = 2
# vLLM's platform sets these for its compiled kernels. A script that has no `__main__` guard
# cannot start its engine by `spawn`.
_KEPT = ("VLLM_WORKER_MULTIPROC_METHOD", "OMP_NUM_THREADS", "LD_PRELOAD")

# Its warning that it takes a fixed size for the KV cache is untrue here: the worker sizes that.
logging.getLogger(CpuPlatform.__module__).addFilter(lambda one: "KVCACHE_SPACE" not in one.msg)
os.environ.update(
    # No thread is pinned to a core. In 0.10 "auto" means that, for the architecture below.
    VLLM_CPU_OMP_THREADS_BIND="auto" if INTERFACE is Interface.V0_10 else "nobind",
    # DeepSeek's latent attention is then computed as ordinary attention.
    VLLM_MLA_DISABLE="1",
)
if INTERFACE is not Interface.V0_35:
    os.environ["VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE"] = "shm"  # not NCCL
# A forked engine would wait for ever on its parent's OpenMP threads, so those are ended first.
os.register_at_fork(
    before=functools.partial(ctypes.CDLL(torch._C.__file__).omp_pause_resource_all, _OMP_PAUSE_HARD)
)


class TorchCpuPlatform(CpuPlatform):  # type: ignore[misc]
    # Ray only counts its GPUs, so `ray start --num-gpus N` gives a node N ranks here too.
    ray_device_key = "GPU"
    ranks_on_this_node = 1

    @classmethod
    def device_count(cls) -> int:
        """vLLM works out from this which ranks share a node."""
        return cls.ranks_on_this_node

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """For each architecture that vLLM knows, it calls kernels that were built for it."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's are for CUDA. The worker installs ours."""

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return resources.free_memory()

    @classmethod
    def default_v1(cls, model_config: Any) -> bool:
        return True

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        settings.replace_gpu_settings()
        if INTERFACE is Interface.V0_10:
            from vllm.engine.arg_utils import EngineArgs

            # There is no V0 for CPUs to fall back on, and our attention has sliding windows.
            EngineArgs._is_v1_supported_oracle = lambda self, model_config: True

    @classmethod
    def get_attn_backend_cls(cls, *others: Any, **named: Any) -> Any:
        if INTERFACE is Interface.V0_10:
            return f"{__package__}.backend.Backend"
        return super().get_attn_backend_cls(*others, **named)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.TorchCpuWorker"
        if INTERFACE is Interface.V0_10:
            compilation.level = 0
            vllm_config.cache_config.block_size = 16

        # vLLM would turn Ray, and a worker inside the engine's process, into its "mp" executor.
        executor = parallel.distributed_executor_backend
        kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
        parallel.distributed_executor_backend = "mp"
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        for name in _KEPT:
            os.environ.pop(name, None)
        os.environ.update(kept)

        compilation.custom_ops = ["none"]  # each layer then runs its reference code, in torch
        if vllm_config.model_config is not None:
            settings.share_cores(parallel)
