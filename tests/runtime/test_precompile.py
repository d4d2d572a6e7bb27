"""Which Triton kernels the entrypoint compiles ahead, and that two processes take turns."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from startup import precompile
from startup.devices import Gpu
from support.stand_in import TOP
from vllm_images.stacks.lockfile import shipped_locks

VLLM = shipped_locks()["cu130"].version("vllm")
GROUPS = list(json.loads(Path(precompile.LISTS, f"vllm-{VLLM}.json").read_bytes()))


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def groups(capability="9.0", vllm=VLLM, cores=8):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        gpus = [Gpu(0, "GPU-0", "H100", capability)] if capability else []
        commands = precompile.planned(vllm, gpus, {"TRITON_CACHE_DIR": str(tmp_path)})
        return {command[-2]: command[-1] for command in commands}

    return groups


def test_each_group_is_compiled_once_for_a_kind_of_gpu(groups):
    marks = groups()
    assert list(marks) == GROUPS
    Path(marks[GROUPS[0]]).touch()
    assert (list(groups()), list(groups("8.0"))) == (GROUPS[1:], GROUPS)


def test_the_server_keeps_a_core_to_itself(groups):
    assert [list(groups(cores=cores)) for cores in (1, 2)] == [[], GROUPS[:1]]


@pytest.mark.parametrize("case", [{"capability": ""}, {"capability": "7.5"}, {"vllm": "0.10.2"}])
def test_nothing_is_compiled_that_vllm_would_not_use(groups, case):
    assert groups(**case) == {}


TURNS = """
import os, types, vllm_images_precompile

class JITFunction:
    __name__ = "kernel"
    def _do_compile(self, key, work):
        return work()

vllm_images_precompile.take_turns(types.SimpleNamespace(JITFunction=JITFunction))
os.environ["_VLLM_IMAGES_TURNS"] = f"/proc/{os.getpid()}/fd/{os.memfd_create('turns')}"
(begun, begin), (allowed, allow) = os.pipe(), os.pipe()
if os.fork() == 0:
    def slowly():
        os.write(begin, b"."), os.read(allowed, 1)
        __import__("time").sleep(0.3), print("first")
    JITFunction()._do_compile("a", slowly)
    os._exit(0)
os.read(begun, 1)
JITFunction()._do_compile("b", lambda: (print("another kernel"), os.write(allow, b".")))
JITFunction()._do_compile("a", lambda: print("second"))
"""


def test_a_process_waits_only_for_the_very_kernel_that_another_compiles():
    command = [sys.executable, "-Buc", TURNS]
    printed = subprocess.check_output(command, cwd=TOP / "site", text=True, timeout=60)
    assert printed.splitlines() == ["another kernel", "first", "second"]
