"""Whole models with random weights, so that no download is needed."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from probe.families import FAMILIES
from probe.samples import write_model

DENSE_LAYERS, MOE_LAYERS = 36, 48  # of Qwen3-8B and Qwen3-30B-A3B
_FILES = 4
_ONE = b"\x80\x3f"  # in bfloat16

Shapes = dict[str, tuple[int, ...]]


def write_config(family: str, layers: int, folder: Path) -> dict[str, Any]:
    config = FAMILIES[family].config | {"num_hidden_layers": layers}
    write_model(FAMILIES[family]._replace(config=config), folder)
    return config


def write_dense(layers: int, folder: Path) -> None:
    tensors = list(_shapes(write_config("qwen3", layers, folder)))
    chance = random.Random(0)
    noise = bytearray(chance.randbytes(1 << 24))
    noise[1::2] = noise[1::2].translate(bytes(0x3C | byte & 0x80 for byte in range(256)))  # ±0.02
    files = {f"model-{n}.safetensors": dict(tensors[n::_FILES]) for n in range(_FILES)}
    for name, shapes in files.items():
        with (folder / name).open("wb") as file:
            file.write(_header(shapes))
            for shape in shapes.values():
                if len(shape) == 1:
                    file.write(_ONE * shape[0])
                    continue
                for _ in range(shape[0]):
                    start = chance.randrange(0, len(noise) - 2 * shape[1], 2)
                    file.write(noise[start : start + 2 * shape[1]])
    places = {tensor: name for name, shapes in files.items() for tensor in shapes}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer: Shapes = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, hidden)),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.down_proj": (hidden, mlp),
    }
    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", (config["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    for number in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{number}.{name}.weight", one) for name, one in layer.items())


def _header(shapes: Shapes) -> bytes:
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
