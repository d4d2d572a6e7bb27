"""Fewer CUDA graphs for the steps that have prompts. Steps that only decode keep all of theirs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_USERS_CHOICES = (
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
)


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
