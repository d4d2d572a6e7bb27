"""The Compose file, started for real: by Docker, and by Podman through its own socket."""

import json
import os
import subprocess
import tempfile
import urllib.error
import urllib.request
import uuid

import pytest
import yaml

import vllm_images
from support.cli import run_cli, run_json
from support.stand_in import AWKWARD, MODEL, need, vllm_arguments, wait_for
from vllm_images.serving.engines.ports import free_port
from vllm_images.serving.manifests.document import to_yaml


@pytest.fixture(params=["podman", pytest.param("docker", marks=pytest.mark.docker)])
def engine(request, serving_image):
    """Its name, and the variables that lead Compose to it. It holds the image."""
    need("docker-compose", request.param)
    if request.param == "docker":
        vllm_images.load(serving_image.path, engine="docker")
        yield "docker", {}
        return
    env = request.getfixturevalue("podman")
    run_json("load", serving_image.path, "--engine", "podman", env=env)
    with tempfile.TemporaryDirectory() as short:
        command = ["podman", "system", "service", "--time=0", f"unix://{short}/socket"]
        with subprocess.Popen(command, env=os.environ | env) as service:
            try:
                wait_for(lambda: os.path.exists(f"{short}/socket"))
                yield "podman", {**env, "DOCKER_HOST": command[-1]}
            finally:
                service.terminate()


def status(port, key):
    address, opener = f"http://127.0.0.1:{port}/v1/models", urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())  # with no proxy, and no errors
    try:
        request = urllib.request.Request(address, headers={"Authorization": f"Bearer {key}"})
        with opener.open(request, timeout=5) as answer:
            return answer.status
    except OSError:
        return None


def test_it_serves_as_any_user_with_a_read_only_root(engine, serving_image, tmp_path):
    program, env = engine
    port, project = free_port(), f"test{uuid.uuid4().hex[:8]}"
    done = run_cli(
        *("deploy", serving_image.path, "--format", "compose", "--model", MODEL, "--name", "chat"),
        *("--port", port, "--user", 4321, "--env", f"X={AWKWARD} ${{HOME}}"),
        *("--", "--served-model-name", AWKWARD, "$HOME"),
    )
    assert done.returncode == 0, done.stderr
    (tmp_path / "whole.yaml").write_text(done.stdout)
    document = yaml.safe_load(done.stdout)
    service = document["services"]["chat"]
    assert service.pop("deploy")["resources"]["reservations"]["devices"][0]["count"] == 1  # no GPU
    if program == "podman":
        service["network_mode"] = "slirp4netns"  # which leaves the machine's firewall alone
    (tmp_path / "compose.yaml").write_text(to_yaml([document]))

    def compose(*words, file="compose.yaml", key="a $ecret key", check=True):
        done = subprocess.run(
            ["docker-compose", "-p", project, "-f", file, *words],
            env={**os.environ, **env, "VLLM_API_KEY": key},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stderr
        return done

    assert "nvidia" in compose("config", file="whole.yaml").stdout
    assert "VLLM_API_KEY" in compose("config", key="", check=False).stderr
    try:
        compose("up", "-d")
        container = compose("ps", "-q").stdout.strip()

        def ask(*words):
            return subprocess.check_output([program, *words], env=os.environ | env, text=True)

        assert wait_for(lambda: status(port, "a $ecret key")) == 200
        assert status(port, "another") == 401
        assert vllm_arguments(ask("logs", container))[-2:] == [AWKWARD, "$HOME"]
        inside = 'id -u; echo "$X"; ls -d /var/tmp/*/no-gpu; touch /file 2>&1; df -h /dev/shm'
        seen = ask("exec", container, "sh", "-c", inside)
        assert seen.startswith(f"4321\n{AWKWARD} ${{HOME}}\n/var/tmp/")  # the compile cache
        assert "Read-only file system" in seen
        assert "16G" in seen
        if program == "podman":  # which leaves the timer to systemd
            ask("healthcheck", "run", container)
        wait_for(
            lambda: '"healthy"' in json.dumps(json.loads(ask("inspect", container))[0]["State"])
        )
    finally:
        compose("down", "--volumes", "--timeout", "5")
