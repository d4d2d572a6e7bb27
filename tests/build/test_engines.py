"""The tiny image inside real engines."""

import os
import shutil
import subprocess

import pytest

from support.cli import run_json
from support.images import lock_with
from support.wheels import make_wheel
from vllm_images import load
from vllm_images.core.workspace import Workspace
from vllm_images.images.build.builder import build_lock
from vllm_images.serving.engines.detect import status

CHECKS = r"""
set -e
[ "$(greet)$(greet-script)" = hellohello ]
[ "$(pip list --format freeze)" = greeter==1.0 ]
pip check
python -c 'import os; assert os.environ["GREETER_HOOK"] == "ran"'
cat >/tmp/forks.py <<END
import importlib.metadata, multiprocessing
def scan(_):
    return {len(importlib.metadata.entry_points()) for _ in range(300)}
expected = scan(0)
with multiprocessing.get_context("fork").Pool(4) as pool:
    assert pool.map(scan, range(4), 1) == [expected] * 4
END
python /tmp/forks.py
python -c 'import ssl; assert len(ssl.create_default_context().get_ca_certs()) > 100'
python -v -c 'import greeter, json' 2>/tmp/trace
grep -q 'greeter/__pycache__/__init__.cpython-313.pyc matches' /tmp/trace
grep -q 'json/__pycache__/decoder.cpython-313.pyc matches' /tmp/trace
echo '#include <Python.h>
int main(void) { Py_Initialize(); return PyRun_SimpleString("print(6 * 7)"); }' >/tmp/a.c
cc -I/usr/include/python3.13 /tmp/a.c -lpython3.13 -o /tmp/a
[ "$(/tmp/a)" = 42 ]
[ "$(dpkg -S /usr/bin/gcc)" = "gcc: /usr/bin/gcc" ]
[ -z "$(dpkg --audit)" ]
/sbin/ldconfig -p | grep -q libstdc++.so.6
[ "$(id -un 0)" = root ]
cat /opt/venv/share/greeter/größe.txt
"""


@pytest.mark.docker
def test_the_image_works_in_docker(tiny_image, tmp_path):
    if not status("docker").works:
        pytest.skip(f"docker: {status('docker').detail}")
    loaded = load(tiny_image.path, Workspace(), "docker")
    try:
        assert loaded.image == "vllm-images:tiny"
        assert load(tiny_image.path, Workspace(), "docker") == loaded
        command = ["docker", "run", "--rm", "--network=none", loaded.image, "bash", "-c", CHECKS]
        assert subprocess.check_output(command, text=True).endswith("data\n")
        # An image on the same base is sent without the layers that Docker has.
        other = build_lock(lock_with([make_wheel(tmp_path, "other")], name="other"), Workspace())
        image = load(other.path, Workspace(), "docker").image
        shown = subprocess.check_output(["docker", "run", "--rm", image, "pip", "freeze"])
        subprocess.run(["docker", "rmi", image], check=True, capture_output=True)
        assert shown == b"other==1.0\n"
    finally:
        subprocess.run(["docker", "rmi", loaded.image], check=True, capture_output=True)


def test_podman_loads_it(tiny_image, tmp_path):
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    # Its own storage, so that the tester's images are left alone.
    settings = tmp_path / "storage.conf"
    settings.write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/graph"\nrunroot = "{tmp_path}/run"\n'
    )
    env = {**os.environ, "CONTAINERS_STORAGE_CONF": str(settings)}
    loaded = run_json("load", tiny_image.path, "--engine", "podman", env=env)
    command = ["podman", "image", "inspect", "--format={{.Id}}", loaded["image"]]
    assert subprocess.check_output(command, env=env, text=True).strip() in tiny_image.config.digest
    subprocess.run(["podman", "rmi", loaded["image"]], env=env, check=True, capture_output=True)


def test_no_engine_is_one_message(tiny_image, tmp_path):
    error = run_json("load", tiny_image.path, exit_code=3, env={"PATH": tmp_path})["error"]
    assert "docker: not installed" in error["message"]
    assert "Install" in error["fix"]
