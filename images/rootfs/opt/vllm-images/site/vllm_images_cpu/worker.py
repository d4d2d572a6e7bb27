"""vLLM's CPU worker with our operators, no NUMA binding, and a KV cache that suits the model."""

from __future__ import annotations

import gc
import logging
import mmap
import os
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

from . import operators, resources, settings
from .platform import INTERFACE, TorchCpuPlatform
from .releases import Interface

_GIB = 1 << 30
# Shares of the free memory. The rest is for activations, and for the machine's other programs.
# A cache that is too large gets less than the most, so that the context which vLLM then names
# still fits at the next start, even if a little less is free.
_MOST_SHARE, _REDUCED_SHARE = 0.8, 0.7


class TorchCpuWorker(CPUWorker):  # type: ignore[misc]
    if INTERFACE is Interface.V0_10:
        # CPUWorker's own hangs a pipeline at the first step that has no tokens.
        execute_model = Worker.execute_model

    def __init__(self, *others: Any, **named: Any) -> None:
        operators.install(INTERFACE)
        torch.compiler.set_stance("force_eager")  # a few helpers would each wait for g++
        gc.freeze()  # each collection while the model loads would take a second
        # CPUWorker's own constructor binds the process to a NUMA node, which containers forbid.
        super(CPUWorker, self).__init__(*others, **named)
        self.parallel_config.disable_custom_all_reduce = True
        TorchCpuPlatform.ranks_on_this_node = settings.ranks_on_this_node(self.parallel_config)

    def init_device(self) -> None:
        settings.share_cores(self.parallel_config)
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
        # Its advice to preload tcmalloc is for the compiled kernels.
        logging.getLogger(CPUWorker.__module__).addFilter(lambda r: "LD_PRELOAD" not in r.msg)
        super().init_device()
        if self.parallel_config.use_ray:
            from ray.experimental.channel import ChannelContext

            # Ray's compiled graph would look for the GPU that it counted for this rank.
            ChannelContext.get_current().set_torch_device(torch.device("cpu"))
        if INTERFACE is Interface.V0_10:
            # Our back end takes requests in any order, and this refuses layers of two kinds.
            self.model_runner._may_reorder_batch = lambda scheduled: None

    def load_model(self, *others: Any, **named: Any) -> None:
        super().load_model(*others, **named)
        if torch.backends.mkl.is_available():  # which torch uses otherwise, and is slow on AMD's
            for layer in self.get_model().modules():
                if getattr(layer, "cpu_linear", None):
                    layer.cpu_linear = operators.linear

    def determine_available_memory(self) -> int:
        """One whole context and at least 1 GiB, or what the user named, if that much is free."""
        model, parallel = self.model_config, self.parallel_config
        heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
        token = 2 * heads * model.get_head_size() * model.dtype.itemsize
        # vLLM rounds a context up to whole blocks, and reserves one.
        context = token * (model.max_model_len + 2 * self.cache_config.block_size)
        wanted = (
            getattr(self.cache_config, "kv_cache_memory_bytes", None)
            or int(os.environ.get("VLLM_CPU_KVCACHE_SPACE") or 0) * _GIB
            or max(context, _GIB)
        )
        free = resources.free_memory() / settings.ranks_on_this_node(parallel)
        return int(wanted if wanted <= free * _MOST_SHARE else free * _REDUCED_SHARE)

    def initialize_from_config(self, *others: Any, **named: Any) -> Any:
        with mock.patch.object(torch, "zeros", _untouched_zeros):
            return super().initialize_from_config(*others, **named)

    def _should_warm_up_model(self) -> bool:
        return False


_zeros = torch.zeros


def _untouched_zeros(*size: Any, **named: Any) -> Any:
    """vLLM asks for its KV cache as bytes. Mapped, a page takes memory only once it is used."""
    if named.get("dtype") is torch.int8 and len(size) == 1 and isinstance(size[0], int) and size[0]:
        return torch.frombuffer(mmap.mmap(-1, size[0], mmap.MAP_PRIVATE), dtype=torch.int8)
    return _zeros(*size, **named)
