"""Lets vLLM 0.19 run replicas of a dense model on several nodes.

Each engine forgets the other replicas, but not their nodes, and would take those for its own.
"""

from __future__ import annotations

from vllm_images_hooks import after, vllm_version, wrap

TYPE_CHECKING = False  # typing takes longer to import than Python takes to start
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    after("vllm.v1.engine.core", _wrap_engine)


def _wrap_engine(module: Any) -> None:
    if vllm_version()[:2] == (0, 19):
        wrap(module.EngineCoreProc, "run_engine_core", _run_on_its_own_node)


def _run_on_its_own_node(run: Any, *others: Any, **named: Any) -> Any:
    config = named["vllm_config"]
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1 and not config.model_config.is_moe:
        if parallel.nnodes_within_dp > 1:
            raise ValueError(
                "vLLM 0.19 cannot run replicas of a dense model that each take several nodes. "
                "Ask for at least one replica for each node, or for one in all, or use cu130."
            )
        parallel.nnodes, parallel.node_rank = 1, 0
    return run(*others, **named)
