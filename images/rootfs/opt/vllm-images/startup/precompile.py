"""Compiling, on spare cores, the Triton kernels that vLLM will want whatever the model is.

vLLM compiles each only when it first calls it, and one of them takes half a minute.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys

from . import background, devices

LISTS = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "kernels")
_OLDEST_MAJOR = 8  # on older GPUs vLLM does without the slow kernel


def begin(vllm: str, gpus: list[devices.Gpu], env: dict[str, str]) -> None:
    commands = planned(vllm, gpus, env)
    if not commands:
        return
    with contextlib.suppress(OSError):
        # A file to lock, which needs no folder and goes with the server.
        env["_VLLM_IMAGES_TURNS"] = f"/proc/{os.getpid()}/fd/{os.memfd_create('turns', 0)}"
        without_gpu = {**env, "CUDA_VISIBLE_DEVICES": ""}
        for command in commands:
            background.detach(functools.partial(os.execve, command[0], command, without_gpu))


def planned(vllm: str, gpus: list[devices.Gpu], env: dict[str, str]) -> list[list[str]]:
    """A command for each group of kernels that the cache lacks, as far as there are cores."""
    file, cache = os.path.join(LISTS, f"vllm-{vllm}.json"), env.get("TRITON_CACHE_DIR")
    major, _, minor = gpus[0].capability.partition(".") if gpus else ("", "", "")
    if not (cache and major.isdecimal() and int(major) >= _OLDEST_MAJOR and os.path.exists(file)):
        return []
    with open(file, encoding="utf-8") as text:
        groups = list(json.load(text))
    program = [sys.executable, "-Pm", "vllm_images_precompile", major + minor]
    marks = {group: os.path.join(cache, f"precompiled-{group}-{major}{minor}") for group in groups}
    lacking = [group for group in groups if not os.path.exists(marks[group])]
    spare_cores = len(os.sched_getaffinity(0)) - 1
    return [[*program, file, group, marks[group]] for group in lacking[:spare_cores]]
