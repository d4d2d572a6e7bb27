"""Shortcuts in the start of vLLM's GPU worker. None of them changes what the model computes."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from vllm_images_hooks import wrap

_PIECE = 32 << 20
_SMALLEST_STAGED = 2 << 20
_MOST_COPIERS = 8
_MOST_COMPILERS = 6  # a piece of a model has about as many kernels
_ESTIMATE_GRAPHS = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"


def shorten(worker: Any) -> None:
    """`worker` is vLLM's class."""
    wrap(worker, "init_device", _init_device)
    wrap(worker, "load_model", _load_model)
    wrap(worker, "determine_available_memory", _profile)
    wrap(worker, "compile_or_warm_up_model", _warm_up)


def _init_device(original: Callable[..., Any], *others: Any, **named: Any) -> Any:
    """Triton hashes half a gigabyte of its own files before it looks into its cache."""
    result = original(*others, **named)
    for name in ("triton.runtime.cache", "triton.compiler.compiler"):
        if triton_key := getattr(sys.modules.get(name), "triton_key", None):
            threading.Thread(target=triton_key, daemon=True).start()
            break
    return result


def _load_model(original: Callable[..., Any], *others: Any, **named: Any) -> Any:
    import torch

    # A parallel copy waits for its slowest thread, so none may have to share its core.
    usual = torch.get_num_threads()
    torch.set_num_threads(max(min(usual // 2, _MOST_COPIERS), 1))
    try:
        with _replaced(torch.Tensor, "copy_", staging(torch.Tensor.copy_)):
            return original(*others, **named)
    finally:
        torch.set_num_threads(usual)


def staging(copy: Callable[..., Any]) -> Callable[..., Any]:
    """`Tensor.copy_`, through pinned memory that several cores fill. The driver uses one."""
    import torch

    def staged(into: Any, source: Any, *others: Any, **named: Any) -> Any:
        is_plain_upload = (
            not (others or named)
            and type(into) is type(source) is torch.Tensor
            and (into.is_cuda and source.is_cpu and into.layout == source.layout == torch.strided)
            and (into.dtype, into.shape) == (source.dtype, source.shape)
            and (into.is_contiguous() and source.is_contiguous())
            and not (into.requires_grad or source.requires_grad)
            and source.nbytes >= _SMALLEST_STAGED
            and torch.get_num_threads() > 1
        )
        if not is_plain_upload:
            return copy(into, source, *others, **named)
        stream = torch.cuda.current_stream(into.device)
        pieces = (tensor.view(-1).view(torch.uint8).split(_PIECE) for tensor in (into, source))
        for place, piece in zip(*pieces):
            pinned = piece.pin_memory()
            stream.synchronize()  # the piece before, so that only two are ever pinned
            copy(place, pinned, non_blocking=True)
        stream.synchronize()
        return into

    return staged


def _profile(original: Callable[..., Any], worker: Any, *others: Any, **named: Any) -> Any:
    from vllm import envs

    compilation = worker.compilation_config
    is_measured_later = getattr(worker.cache_config, "enable_extensible_kv_cache", False)
    is_only_logged = not getattr(envs, _ESTIMATE_GRAPHS, True)
    with contextlib.ExitStack() as stack:
        if compilation.mode if hasattr(compilation, "mode") else compilation.level:
            stack.enter_context(_compiling_on_spare_cores(worker))
        if (is_measured_later or is_only_logged) and _ESTIMATE_GRAPHS not in os.environ:
            # vLLM would capture its graphs a first time, only to guess at their size.
            runner = worker.model_runner
            stack.enter_context(_replaced(runner, "profile_cudagraph_memory", lambda: 0))
        return original(worker, *others, **named)


@contextlib.contextmanager
def _compiling_on_spare_cores(worker: Any) -> Iterator[None]:
    """vLLM turns Inductor's processes off, as they would idle beside the server for ever."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import async_compile, config
    from torch._inductor.graph import GraphLowering
    from vllm import envs

    parallel = worker.parallel_config
    ranks = parallel.world_size * parallel.data_parallel_size
    count = min(len(os.sched_getaffinity(0)) // ranks - 1, _MOST_COMPILERS)
    start_pool: Any = getattr(async_compile.AsyncCompile(), "use_process_pool", None)
    has_pool = start_pool and config.worker_start_method == "subprocess"
    if count < 2 or not has_pool or config.compile_threads != 1:
        yield
        return
    # They take seconds to start, so that begins at the first sign that the cache has missed.
    sign = InstructionTranslator if getattr(envs, "VLLM_USE_AOT_COMPILE", False) else GraphLowering
    create = sign.__init__

    def create_with_pool(*others: Any, **named: Any) -> None:
        config.compile_threads = count
        start_pool()
        create(*others, **named)

    try:
        with _replaced(sign, "__init__", create_with_pool):
            yield
    finally:
        if config.compile_threads > 1:
            config.compile_threads = 1
            threading.Thread(target=async_compile.shutdown_compile_workers).start()


def _warm_up(original: Callable[..., Any], *others: Any, **named: Any) -> Any:
    """vLLM would thaw every import, search it all for garbage and freeze it again, twice over."""
    with _replaced(gc, "unfreeze", lambda: None):
        return original(*others, **named)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
