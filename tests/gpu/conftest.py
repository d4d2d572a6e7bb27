import fcntl
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.cli import run_json
from support.gpu_machine import Machine
from support.stand_in import TOP
from vllm_images.serving.engines.detect import host_has_gpu


@pytest.fixture(scope="session", autouse=True)
def private_store():
    """This suite uses the store of the person who runs it, which has the image already."""
    os.environ.pop("VLLM_API_KEY", None)


@pytest.fixture(scope="session")
def chosen(pytestconfig):
    """The target and the engine."""
    option = pytestconfig.option
    if not (option.rehearse or host_has_gpu()):
        pytest.fail("This machine has no NVIDIA GPU. `-- --rehearse` tries the suite on the CPU.")
    target = option.target or run_json("pick")["target"]
    engine = option.engine or ("apptainer" if shutil.which("apptainer") else "docker")
    return os.path.abspath(target) if os.path.exists(target) else target, engine


@pytest.fixture
def machine(chosen, request, tmp_path):
    """Its folder has the image's two tiny models, whose answers are known."""
    cpu = request.config.option.rehearse
    if cpu and request.node.get_closest_marker("needs_gpu"):
        pytest.skip("a rehearsal has no GPU")
    for name in ("dense", "moe"):
        shutil.copytree(TOP / "models" / name, tmp_path / name)
    is_alone = request.node.get_closest_marker("whole_gpu")
    with Path(tempfile.gettempdir(), f"vllm-images-gpu-{os.getuid()}").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        yield Machine(*chosen, cpu, tmp_path)
