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
AS_THE_ENTRYPOINT = """
import os, sys, time
from importlib import metadata
sys.path.append("/opt/vllm-images")
from startup import devices, precompile

os.sched_getaffinity = lambda _: range(8)
start = metadata.version("vllm"), [devices.Gpu(0, "GPU-0", "H100", "9.0")], dict(os.environ)
precompile.begin(*start)
deadline = time.monotonic() + 600
while precompile.planned(*start):
    assert time.monotonic() < deadline
    time.sleep(1)
print(*(name for _, _, names in os.walk(os.environ["TRITON_CACHE_DIR"]) for name in names))
"""


@pytest.fixture
def listed(vllm_version):
    file = Path(LISTS, f"vllm-{'.'.join(map(str, vllm_version))}.json")
    if not file.exists():
        pytest.skip("this vLLM has no list of kernels")
    return [call for group in json.loads(file.read_bytes()).values() for call in group]


def test_each_listed_call_has_the_key_that_it_was_recorded_from(tool, listed):
    target, env, folder = tool
    command = ("--env", "CUDA_VISIBLE_DEVICES=", "--", "python", "-c", KEYS, json.dumps(listed))
    done = run_cli("run", *target, *command, env=env, cwd=folder)
    keys = [line.split(" ", 2)[1:] for line in done.stdout.splitlines() if line.startswith("KEY")]
    assert [call_with(*one) for one in keys] == listed, done.stderr
    assert "COMPILED FOR sm80" in done.stdout


@pytest.mark.slow
def test_the_entrypoint_s_helpers_compile_every_listed_kernel(tool, listed):
    target, env, folder = tool
    done = run_cli("run", *target, "--", "python", "-c", AS_THE_ENTRYPOINT, env=env, cwd=folder)
    wanted = {call["name"].rpartition(".")[2] + ".cubin" for call in listed}
    assert wanted <= set(done.stdout.split()), done.stderr
