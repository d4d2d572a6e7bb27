"""Reading, in a process of its own, what vLLM is about to read: its code, then the weights.

vLLM reads both a little at a time, and the weights only after it has imported everything.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import threading
import time
from collections.abc import Iterator

from . import background, command

Read = tuple[str, int, int]  # path, offset, length

_THREADS = 8
# Until then one thread reads weights. More would queue up ahead of the small reads of the imports.
_SECONDS_OF_IMPORTS = 10
_PIECE = 16 << 20
# Of the memory that is free. More would push out what was read first, before vLLM came to it.
_SHARE = 0.7
# With these, this machine reads other files than the usual ones, or only some of them.
_OTHER_WEIGHTS = ("--load-format", "--download-dir", "--nnodes", "--config", "--headless")
_SPLIT = ("--pipeline-parallel-size", "-pp")


def begin(argv: list[str], env: dict[str, str]) -> None:
    background.detach(lambda: _read_all(planned(argv, env)))


def planned(argv: list[str], env: dict[str, str]) -> Iterator[Read]:
    yield from noted(env, "server")
    yield from noted(env, "worker")
    budget = int(free_memory() * _SHARE)
    for file in weights(argv, env):
        for offset in range(0, os.path.getsize(file), _PIECE):
            if (budget := budget - _PIECE) < 0:
                return
            yield file, offset, _PIECE


def noted(env: dict[str, str], role: str) -> list[Read]:
    """What site/vllm_images_reads.py wrote at an earlier start."""
    file = os.path.join(env.get("VLLM_CACHE_ROOT", ""), "vllm-images-reads", f"{role}.json")
    try:
        with open(file, encoding="utf-8") as text:
            return [(str(path), int(at), int(length)) for path, at, length in json.load(text)]
    except (OSError, ValueError, TypeError):
        return []


def weights(argv: list[str], env: dict[str, str]) -> list[str]:
    """The files that vLLM will load, in its order. None where that is not certain."""
    flags = command.flag_values(argv[2:])
    if len(argv) < 3 or any(flag in flags for flag in _OTHER_WEIGHTS):
        return []
    if any(flags.get(flag, "1") != "1" for flag in _SPLIT):
        return []
    folder = argv[2] if os.path.isdir(argv[2]) else _snapshot(argv[2], flags, env)
    files = sorted(glob.glob("*.safetensors", root_dir=folder))
    with contextlib.suppress(OSError, ValueError, KeyError, AttributeError):
        with open(os.path.join(folder, "model.safetensors.index.json"), "rb") as index:
            listed = set(json.load(index)["weight_map"].values())
        # Mistral's hold the weights twice, and releases differ in which they take.
        if any(name.startswith("consolidated") for name in files):
            return []
        files = [name for name in files if name in listed]
    return [os.path.join(folder, name) for name in files]


def _snapshot(model: str, flags: dict[str, str], env: dict[str, str]) -> str:
    cache = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME", "/"), ".cache")
    hub = env.get("HF_HUB_CACHE") or os.path.join(
        env.get("HF_HOME") or f"{cache}/huggingface", "hub"
    )
    repository = os.path.join(hub, "models--" + model.replace("/", "--"))
    revision = flags.get("--revision") or "main"
    with contextlib.suppress(OSError), open(f"{repository}/refs/{revision}", "rb") as commit:
        revision = os.fsdecode(commit.read().strip())
    return os.path.join(repository, "snapshots", revision)


def free_memory(top: str = "") -> int:
    """The machine's, or less where a job's or a container's control group sets a limit."""
    with open(f"{top}/proc/meminfo", encoding="ascii") as lines:
        free = next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)
    with open(f"{top}/proc/self/cgroup", encoding="utf-8") as lines:
        groups = [line.strip().split(":", 2) for line in lines]
    for _, controller, group in groups:
        if controller not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controller else "memory.max"
        parts = group.split("/")
        for depth in range(1, len(parts) + 1):
            file = os.path.join(f"{top}/sys/fs/cgroup", controller, *parts[:depth], name)
            with contextlib.suppress(OSError, ValueError), open(file, "rb") as limit:
                free = min(free, int(limit.read()))
    return free


def _read_all(reads: Iterator[Read]) -> None:
    turn, imported = threading.Lock(), time.monotonic() + _SECONDS_OF_IMPORTS

    def work(number: int) -> None:
        buffer = memoryview(bytearray(_PIECE))
        while True:
            with turn:
                path, offset, length = next(reads, ("", 0, 0))
            if not path:
                return
            if number and path.endswith(".safetensors"):
                time.sleep(max(imported - time.monotonic(), 0))
            # Really read: FUSE and cluster file systems may ignore advice.
            with contextlib.suppress(OSError), open(path, "rb", 0) as file:
                for at in range(offset, offset + length, _PIECE):
                    os.preadv(file.fileno(), [buffer[: offset + length - at]], at)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(_THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
