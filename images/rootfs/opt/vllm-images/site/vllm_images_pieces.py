"""Equal layers are compiled once and loaded once, as they are anyway from torch 2.9 on.

vLLM cuts a model into a piece for each layer. Torch's own cache key decides which pieces are equal.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

from vllm_images_hooks import wrap


def share(adaptor: Any) -> None:
    """`adaptor` is vLLM's class."""
    wrap(adaptor, "compile", _compile_without_names)
    wrap(adaptor, "load", _load_once)


def _compile_without_names(
    compile_piece: Callable[..., Any], adaptor: Any, piece: Any, *others: Any, **named: Any
) -> Any:
    """The names of a piece's variables have its layer's number, and are part of the key."""
    piece = copy.deepcopy(piece)
    for number, node in enumerate(piece.graph.nodes):
        node.name = f"value_{number}"
        if node.op == "placeholder":
            node.target = node.name
    piece.recompile()
    return compile_piece(adaptor, piece, *others, **named)


def _load_once(
    load: Callable[..., Any], adaptor: Any, handle: tuple[str, str], *others: Any, **named: Any
) -> Any:
    key = tuple(os.listdir(os.path.join(handle[1], "aotautograd")))
    loaded = vars(adaptor).setdefault("_vllm_images_loaded", {})
    if key not in loaded:
        loaded[key] = load(adaptor, handle, *others, **named)
    return loaded[key]
