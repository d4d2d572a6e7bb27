"""The list of Triton kernels against the image's own vLLM and Triton, which need no GPU for it."""

import json
from pathlib import Path

import pytest
from benchmarks.serving.kernels import call_with

from startup.precompile import LISTS
from support.cli import run_cli

KEYS = """
import json, sys, triton, vllm_images_precompile

def note(key, fn, **_):
    print("KEY", f"{fn.module}.{fn.name}", key)
    return fn.name != "_temperature_kernel"  # which leaves the others uncompiled

triton.knobs.runtime.jit_cache_hook = note
triton.knobs.compilation.listener = lambda metadata, **_: print("COMPILED FOR", metadata["arch"])
vllm_images_precompile.compile_kernels(json.loads(sys.argv[1]), 80)
"""


def test_each_listed_call_has_the_key_that_it_was_recorded_from(tool, vllm_version):
    file = Path(LISTS, f"vllm-{'.'.join(map(str, vllm_version))}.json")
    if not file.exists():
        pytest.skip("this vLLM has no list of kernels")
    listed = [call for group in json.loads(file.read_bytes()).values() for call in group]
    target, env, folder = tool
    command = ("--env", "CUDA_VISIBLE_DEVICES=", "--", "python", "-c", KEYS, json.dumps(listed))
    done = run_cli("run", *target, *command, env=env, cwd=folder)
    keys = [line.split(" ", 2)[1:] for line in done.stdout.splitlines() if line.startswith("KEY")]
    assert [call_with(*one) for one in keys] == listed, done.stderr
    assert "COMPILED FOR sm80" in done.stdout
