"""The Compose file that `deploy` prints, started unchanged with the real vLLM."""

import os
import subprocess
import uuid

import openai
import pytest

from support import chat
from support.cli import run_json
from support.stand_in import MODEL, need, wait_for
from vllm_images.node.ask import is_healthy
from vllm_images.serving.engines.ports import free_port


@pytest.mark.docker
def test_it_answers_as_any_user_with_a_read_only_root(layout, tmp_path):
    need("docker-compose")
    port, key = free_port(), "a $ecret key"
    (tmp_path / "vllm.yaml").write_text(f"port: {port}\nserved-model-name: chat\n")
    options = ("--format", "compose", "--cpu", "--user", 4321, "--env", "OMP_NUM_THREADS=1")
    flags = ("--", "--config", "vllm.yaml")
    found = run_json("deploy", layout, "--model", MODEL, *options, *flags, cwd=tmp_path)
    (tmp_path / "compose.yaml").write_text(found["yaml"])
    project = f"test{uuid.uuid4().hex[:8]}"

    def compose(*words):
        command = ["docker-compose", "-p", project, "-f", tmp_path / "compose.yaml", *words]
        return subprocess.check_output(command, env={**os.environ, "VLLM_API_KEY": key}, text=True)

    url = f"http://127.0.0.1:{port}/v1"
    try:
        compose("up", "-d")
        wait_for(lambda: is_healthy(url) or "Traceback" in compose("logs"), 300)
        assert is_healthy(url), compose("logs")
        assert chat.answers(chat.client(url, key), "chat") == chat.KNOWN_ANSWERS
        with pytest.raises(openai.AuthenticationError):
            chat.client(url, "another").models.list()
    finally:
        compose("down", "--volumes", "--timeout", "20")
