"""`serve` with the real vLLM, as a user starts it."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from support.cli import COMMAND


@pytest.fixture
def tool(request, user):
    """The target with its --engine, the variables, and a folder to run in."""
    engine = getattr(request, "param", "apptainer")
    target = request.getfixturevalue("layout" if engine == "docker" else "sandbox")
    env = {**user.env, "OMP_NUM_THREADS": "1"}
    if engine == "apptainer":
        env["VLLM_IMAGES_CACHE"] = str(user.folder("store/compile").parent)
    return [str(target), "--engine", engine, "--env", "OMP_NUM_THREADS"], env, user.folder()


@contextmanager
def serving(tool, *arguments, cpu=True):
    """Yields what `serve --json` prints once the server is ready. Ctrl-C ends it."""
    target, env, folder = tool
    command = [*COMMAND, "serve", *target, *["--cpu"] * cpu, "--json", *map(str, arguments)]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, env=os.environ | env, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            lines = iter(process.stdout.readline, "")
            text = "".join(iter(lambda: next(lines, "}\n"), "}\n"))
            assert '"url"' in text, text + (folder / "log").read_text()
            yield json.loads(text + "}")
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()  # it reports the interruption, so its pipe must stay open
    assert process.returncode == 130
