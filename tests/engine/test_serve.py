"""`serve --cpu` and `run --cpu`, with the real vLLM under Docker and Apptainer."""

import json
import shutil
import subprocess
from pathlib import Path

import openai
import pytest

from support import chat
from support.cli import run_cli, run_json
from support.servers import serving
from support.stand_in import TOP, processes_with
from vllm_images.serving.engines.ports import free_port

BOTH = ["apptainer", pytest.param("docker", marks=pytest.mark.docker)]


@pytest.mark.parametrize("tool", BOTH, indirect=True)
def test_a_newcomers_first_chat(tool, chat_model):
    port = free_port()
    with serving(tool, "--model", chat_model, "--port", port) as ready:
        key = Path(ready["key_file"]).read_text().strip()
        question = [{"role": "user", "content": "What is the capital of France?"}]
        pieces = chat.streamed(
            chat.client(ready["url"], key), ready["model"], question, max_tokens=16
        )
        assert "Paris" in "".join(pieces)
        assert len(pieces) > 3

        answer = json.loads(subprocess.check_output(["bash", "-c", ready["example"]]))
        assert answer["choices"][0]["message"]["content"]
        with pytest.raises(openai.AuthenticationError):
            chat.client(ready["url"], "another").models.list()
        assert not processes_with(key)

        target, env, _ = tool
        second = (*target, "--cpu", "--model", chat_model, "--port", port)
        assert (
            "Cannot listen" in run_json("serve", *second, env=env, exit_code=2)["error"]["message"]
        )
    assert key not in (tool[2] / "log").read_text()
    assert not Path(ready["key_file"]).exists()
    assert not processes_with(f"--port\0{port}")


def test_two_ranks_with_settings_from_a_file_and_no_key(tool, user):
    model = shutil.copytree(TOP / "models/moe", user.folder() / "moe")
    port, config = free_port(), user.folder() / "vllm.yaml"
    config.write_text(f"port: {port}\nserved-model-name: experts\ntensor-parallel-size: 2\n")
    with serving(tool, "--model", model, "--no-key", "--", "--config", config) as ready:
        assert (ready["url"], ready["model"]) == (f"http://127.0.0.1:{port}/v1", "experts")
        assert chat.answers(chat.client(ready["url"], "unused"), "experts") == chat.KNOWN_ANSWERS
    assert "world_size=2" in (log := (tool[2] / "log").read_text()) or "world size 2" in log


@pytest.mark.slow
def test_two_replicas_answer_behind_one_address(tool, user):
    model = shutil.copytree(TOP / "models/dense", user.folder() / "dense")
    with serving(tool, "--model", model, "--replicas", 2, "--port", free_port()) as ready:
        server = chat.client_of(ready)
        assert chat.answers(server, ready["model"]) == chat.KNOWN_ANSWERS
    assert "DP1" in (tool[2] / "log").read_text()


SCRIPT = """
from vllm import LLM, SamplingParams

llm = LLM("/opt/vllm-images/models/dense", gpu_memory_utilization=0.9, dtype="bfloat16")
[result] = llm.chat([{"role": "user", "content": "What is 2 + 3?"}], SamplingParams(temperature=0))
print("ANSWER", result.outputs[0].text)
"""


def test_a_users_own_script_runs_unchanged(tool):
    target, env, folder = tool
    (folder / "mine.py").write_text(SCRIPT)
    done = run_cli("run", *target, "--cpu", "--", "python", "mine.py", env=env, cwd=folder)
    assert "ANSWER 2 + 3 is 5.\n" in done.stdout, done.stdout + done.stderr
