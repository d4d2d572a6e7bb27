"""Fewer CUDA graphs for the steps that have prompts. Steps that only decode keep all of theirs."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

from vllm_images_hooks import wrap

_USERS_CHOICES = (
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
)
_USUAL_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]


def thinned(sizes: list[int]) -> list[int]:
    """A step is padded by at most 24 tokens more than with all of vLLM's sizes."""
    return [n for n in sizes if n <= 16 or n % (16 if n <= 128 else 32) == 0 or n == max(sizes)]


def with_fewer_sizes(split: Callable[..., Any], config: Any, is_given: bool, *others: Any) -> Any:
    from vllm.platforms import current_platform

    graphs = config.compilation_config
    if not (
        is_given
        or any(getattr(graphs, name) is not None for name in _USERS_CHOICES)
        or config.performance_mode == "interactivity"
        # Blackwell has a list of its own for these steps.
        or current_platform.get_cudagraph_capture_defaults(config).max_prefill_tokens
    ):
        graphs.prefill_cudagraph_capture_token_sizes = thinned(graphs.cudagraph_capture_sizes)
    return split(config, is_given, *others)


def pad_prompts_further(dispatcher: Any) -> None:
    """For vLLM 0.19, which has one list of sizes. It captures a graph for each padded size."""
    wrap(dispatcher, "initialize_cudagraph_keys", _choose_sizes)
    wrap(dispatcher, "_create_padded_batch_descriptor", _pad)


def _choose_sizes(
    initialize: Callable[..., Any], dispatcher: Any, mode: Any, *others: Any, **named: Any
) -> Any:
    config = dispatcher.vllm_config
    sizes = config.compilation_config.cudagraph_capture_sizes or []
    special = (
        sizes != _USUAL_SIZES[: len(sizes)],
        config.compilation_config.compile_sizes,
        # With these, steps that only decode also use the graphs for prompts.
        mode.name != "FULL_AND_PIECEWISE",
        config.speculative_config,
        config.parallel_config.data_parallel_size > 1,
        config.cache_config.kv_sharing_fast_prefill,
        config.model_config.is_encoder_decoder,
        not config.model_config.disable_cascade_attn,
    )
    # So does the fullest such step, if it is padded beyond the most requests.
    fullest = [n for n in sizes if n >= config.scheduler_config.max_num_seqs][:1]
    dispatcher.sizes_for_prompts = None if any(special) else sorted({0, *thinned(sizes), *fullest})
    return initialize(dispatcher, mode, *others, **named)


def _pad(
    describe: Callable[..., Any], dispatcher: Any, tokens: int, only_decodes: bool, *others: Any
) -> Any:
    if (sizes := dispatcher.sizes_for_prompts) and not only_decodes:
        tokens = sizes[bisect.bisect_left(sizes, tokens)]
    return describe(dispatcher, tokens, only_decodes, *others)
