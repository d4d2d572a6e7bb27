"""The entrypoint outside a container, with the shipped support tables and a made-up driver."""

import ctypes.util
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.stand_in import TOP, need, write_program
from vllm_images.core import shipped
from vllm_images.diagnostics.explain import verdict
from vllm_images.hardware.host import resolve_host
from vllm_images.images.build.recipe import recipe_for
from vllm_images.serving.container import Runnable, RunOptions
from vllm_images.serving.engines.command import invocation
from vllm_images.stacks.lockfile import shipped_locks

A100 = {"FAKE_DRIVER": "570.124.06", "FAKE_SM": "80,80"}


@pytest.fixture(scope="module")
def entrypoints(tmp_path_factory):
    found = {}
    for name, lock in shipped_locks().items():
        top = tmp_path_factory.mktemp(name)
        for part in ("bin", "startup"):
            shutil.copytree(TOP / part, top / part)
        recipe = recipe_for(lock.model_copy(update={"env": {"CUDA_PATH": "/from/the/spec"}}))
        written = next(file for file in recipe.files if file.path.endswith("/requirements.json"))
        (top / "requirements.json").write_bytes(written.content)
        found[name] = [sys.executable, "-IS", top / "bin/entrypoint"]
    return found


@pytest.fixture
def enter(entrypoints, driver, tmp_path):
    write_program(tmp_path / "bin", "vllm", 'echo "$@"')

    def enter(*argv, target="cu128", prefix=(), **env):
        base = {
            "PATH": f"{tmp_path}/bin:/usr/bin:/bin",
            "HOME": tmp_path,
            "LD_LIBRARY_PATH": driver,
        }
        return subprocess.run(
            [*prefix, *entrypoints[target], *argv], env=base | env, capture_output=True, text=True
        )

    return enter


@pytest.fixture
def inside(enter):
    def inside(**env):
        done = enter("env", "-0", **env)
        assert done.returncode == 0, done.stderr
        found = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
        return {**found, "notes": done.stderr}

    return inside


def test_the_host_is_kept_out_and_settings_are_kept(inside, driver, tmp_path):
    (tmp_path / "libcudart.so.12").touch()
    poison = dict.fromkeys(
        ("PYTHONPATH", "PYTHONHOME", "CC", "CUDA_HOME", "SSL_CERT_FILE"), "/nope"
    )
    settings = dict.fromkeys(("HF_TOKEN", "NCCL_DEBUG", "VLLM_PORT", "https_proxy"), "kept")
    env = inside(**poison, **settings, CUDA_PATH="/nope", LD_LIBRARY_PATH=f"{tmp_path}:{driver}")
    assert not poison.keys() & env.keys()
    assert settings.items() <= env.items()
    assert env["LD_LIBRARY_PATH"] == f"/usr/local/nvidia/lib64:{driver}"
    assert env["CUDA_PATH"] == "/from/the/spec"


def test_a_path_is_let_in_on_purpose(inside):
    env = inside(
        PYTHONPATH="/a", LD_LIBRARY_PATH="/b", CC="x", VLLM_IMAGES_KEEP="PYTHONPATH,LD_LIBRARY_PATH"
    )
    assert (env["PYTHONPATH"], env["LD_LIBRARY_PATH"], env.get("CC")) == ("/a", "/b", None)


def test_apptainer_shell_keeps_out_the_same_names():
    script = (shipped.ROOTFS / ".singularity.d/env/05-vllm-images.sh").read_text()
    listing = re.search(r"KEPT_OUT = \((.*?)\n\)", (TOP / "startup/isolation.py").read_text(), re.S)
    assert set(re.findall(r"(\w+)=''", script)) == set(re.findall(r'"(\w+)"', listing[1]))


def test_an_nccl_plugin_is_dropped_only_if_absent(inside, tmp_path):
    site = {"NCCL_NET": "AWS Libfabric", "NCCL_NET_PLUGIN": "ofi"}
    env = inside(**site)
    assert not site.keys() & env.keys()
    assert "dropped NCCL_NET=AWS Libfabric" in env["notes"]
    assert inside(NCCL_NET="Socket")["NCCL_NET"] == "Socket"
    (tmp_path / "libnccl-net-ofi.so").touch()
    env = inside(**site, LD_LIBRARY_PATH=tmp_path, VLLM_IMAGES_KEEP="LD_LIBRARY_PATH")
    assert site.items() <= env.items()


def test_infiniband_is_asked_for_only_with_its_library(inside, tmp_path):
    (tmp_path / "libibverbs.so.1").touch()
    let_in = {"LD_LIBRARY_PATH": tmp_path, "VLLM_IMAGES_KEEP": "LD_LIBRARY_PATH"}
    assert inside(NCCL_NET="IB", **let_in)["NCCL_NET"] == "IB"
    script = (
        "from startup import isolation; isolation._SYSTEM_FOLDERS = (); env = {'NCCL_NET': 'IB'}; "
        "isolation.drop_absent_nccl_plugin(env); print(env)"
    )  # as in the image, whatever this machine has installed
    assert subprocess.check_output([sys.executable, "-Bc", script], cwd=TOP) == b"{}\n"


GUARD = ("--middleware", "vllm_images_auth.RequireKey")
ASK = """
import asyncio, os, vllm_images_auth
async def app(scope, receive, send): print(200)
async def send(message): "status" in message and print(message["status"])
print("VLLM_API_KEY" in os.environ)
for key in (b"Bearer sesame", b"Bearer ", b""):
    scope = {"type": "http", "path": "/v1/models", "headers": [(b"authorization", key)]}
    asyncio.run(vllm_images_auth.RequireKey(app)(scope, None, send))
"""


@pytest.mark.parametrize(
    ("target", "flags", "env", "seen"),
    [
        ("cu129", GUARD, {}, False),
        ("cu129", (), {}, True),
        ("cu129", GUARD, {"VLLM_USE_RUST_FRONTEND": "1"}, True),
        ("cu128", GUARD, {}, True),
        ("cu130", GUARD, {}, True),
    ],
)
def test_a_vllm_that_would_store_the_key_leaves_it_to_our_guard(
    enter, tmp_path, target, flags, env, seen
):
    site = next(shipped.ROOTFS.rglob("vllm_images_auth.py")).parent
    write_program(tmp_path / "bin", "vllm", f'PYTHONPATH={site} exec {sys.executable} -Bc "$ASK"')
    done = enter("a/b", *flags, target=target, VLLM_API_KEY="sesame", ASK=ASK, **env)
    assert done.stdout.split() == [str(seen), "200", "401", "401"], done.stderr


@pytest.mark.parametrize(
    ("target", "host", "cause", "instead"),
    [
        ("cu130", A100, "driver-too-old", "cu128"),
        ("cu130", {"FAKE_DRIVER": "580.65", "FAKE_SM": "80,70"}, "gpu-arch-unsupported", "cu129"),
        (
            "cu128",
            {"FAKE_DRIVER": "470.82", "FAKE_SM": "80,80"},
            "driver-too-old",
            "what each one needs",
        ),
    ],
)
def test_a_host_that_cannot_run_the_image_is_told_what_would(enter, target, host, cause, instead):
    handed = invocation(Runnable("apptainer", "x.sif", ""), ["true"], RunOptions(gpus=True)).env
    picks = handed["APPTAINERENV_VLLM_IMAGES_PICKS"]
    done = enter("echo", "ran", target=target, VLLM_IMAGES_PICKS=picks, **host)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"error: {cause}" in done.stderr
    assert instead in done.stderr.partition("fix:")[2]
    assert enter("echo", "ran", target=target, VLLM_IMAGES_SKIP_CHECK="1", **host).stdout == "ran\n"


def test_only_an_engine_that_needs_a_gpu_is_refused_without_one(enter):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a libcuda.so of its own")
    for command in ("serve", "run-batch"):
        done = enter("vllm", command, "a/b", LD_LIBRARY_PATH="")
        assert (done.returncode, done.stdout) == (1, "")
        assert "error: no-gpu-visible" in done.stderr
    assert enter("vllm", "serve", "--help=all", LD_LIBRARY_PATH="").returncode == 0
    assert enter("a/b", LD_LIBRARY_PATH="", VLLM_IMAGES_CPU="1").returncode == 0


def test_the_cpu_needs_no_driver_that_suits_the_image(enter):
    assert enter("echo", "ran", target="cu130", VLLM_IMAGES_CPU="1", **A100).stdout == "ran\n"


def test_a_bare_image_points_to_pick_for_this_host(enter):
    fix = enter("true", target="cu130", **A100).stderr.partition("fix:")[2]
    assert "`vllm-images pick --driver 570.124.06 --gpu 8.0`" in fix


def test_a_gpu_that_is_not_selected_is_not_judged(enter):
    host = {"FAKE_DRIVER": "580.65", "FAKE_SM": "80,70", "CUDA_VISIBLE_DEVICES": "0"}
    assert enter("true", target="cu130", **host).returncode == 0


def test_a_driver_that_hangs_does_not_hold_the_command(inside):
    assert "slow to answer" in inside(FAKE_HANG="1")["notes"]


def test_uuids_become_indexes_where_vllm_needs_that(inside):
    host = {**A100, "FAKE_DRIVER": "580.65", "CUDA_VISIBLE_DEVICES": "GPU-bbbbbbbb-0000,GPU-aaaa"}
    env = inside(**host)
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("1,0", "PCI_BUS_ID")
    assert inside(target="cu130", **host)["CUDA_VISIBLE_DEVICES"] == host["CUDA_VISIBLE_DEVICES"]
    assert "gpu-uuid-visible-devices" in inside(**A100, CUDA_VISIBLE_DEVICES="GPU-cccc")["notes"]


def test_caches_are_kept_for_each_image_and_gpu(inside, tmp_path):
    def cache(**env):
        return inside(**{**A100, "VLLM_IMAGES_RECIPE": "sha256:1", **env})["TRITON_CACHE_DIR"]

    assert cache() == cache()
    assert cache().startswith(f"{tmp_path}/.cache/vllm-images/compile/cu128-1/")
    assert len({cache(), cache(FAKE_SM="86,86"), cache(VLLM_IMAGES_RECIPE="sha256:2")}) == 3
    assert cache(TRITON_CACHE_DIR=f"{tmp_path}/mine") == f"{tmp_path}/mine"
    assert cache(TRITON_CACHE_DIR="/proc/none") == cache()


def test_a_missing_home_and_a_long_tmpdir_are_replaced(inside, tmp_path):
    (long := tmp_path / ("t" * 150)).mkdir()
    env = inside(HOME="/proc/none", TMPDIR=long)
    assert env["TMPDIR"] == env["VLLM_RPC_BASE_PATH"] == env["RAY_TMPDIR"] == "/tmp"
    assert env["VLLM_CACHE_ROOT"].startswith(f"/tmp/vllm-images-{os.getuid()}")


def test_triton_can_link_where_the_engine_brings_only_libcuda_so_1(inside, driver):
    if Path("/usr/lib/x86_64-linux-gnu/libcuda.so").exists():
        pytest.skip("this machine has a libcuda.so of its own")
    assert (Path(inside()["LIBRARY_PATH"]) / "libcuda.so").resolve() == driver / "libcuda.so.1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("--port 1 --model a/b --seed 2", "serve a/b --port 1 --seed 2"),
        ("--model=a/b", "serve a/b"),
        ("a/b --port 1", "serve a/b --port 1"),
        ("vllm chat", "chat"),
    ],
)
def test_arguments_are_taken_as_by_the_official_image(enter, given, expected):
    assert enter(*given.split(), **A100).stdout == expected + "\n"


def test_exit_codes_and_signals_are_the_commands(enter):
    assert enter("sh", "-c", "exit 42").returncode == 42
    assert enter("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert [enter(*argv).returncode for argv in (["absent"], ["/"], [])] == [127, 126, 2]


@pytest.fixture
def as_process_1():
    need("unshare")
    prefix = ("unshare", "--pid", "--fork", "--mount-proc")
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace needs root")
    return prefix


def test_as_process_1_it_passes_signals_on(enter, as_process_1):
    assert enter("sh", "-c", "kill -TERM 1; exec sleep 20", prefix=as_process_1).returncode == 143
    assert enter("sh", "-c", "(true &); sleep 0.1; exit 5", prefix=as_process_1).returncode == 5


def test_the_thread_that_asks_the_driver_cannot_swallow_a_signal(enter, as_process_1):
    masks = "awk '/SigBlk/ {print $2}' /proc/1/task/*/status /proc/self/status"
    done = enter("sh", "-c", masks, prefix=as_process_1, FAKE_HANG="1")
    _, thread, command = (int(mask, 16) for mask in done.stdout.split())
    assert all(thread >> (number - 1) & 1 for number in (signal.SIGTERM, signal.SIGCHLD))
    assert command == 0


def test_it_adds_little_time(enter):
    enter("true", **A100)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    enter("true", **A100)
    assert sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before < 0.3


def test_the_target_that_would_run_is_worked_out_only_after_a_refusal(enter, monkeypatch):
    options = RunOptions(gpus=True, explained=True)
    assert not invocation(Runnable("apptainer", "x.sif", ""), ["true"], options).env
    refusal = enter("true", target="cu130", FAKE_DRIVER="550.54", FAKE_SM="89,89").stderr
    monkeypatch.setattr(verdict, "detect_host", lambda: resolve_host("550.54", "RTX 4090"))
    assert "Use the target cu128" in verdict.verdict(refusal)[0].fix
