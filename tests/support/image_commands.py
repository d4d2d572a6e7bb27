"""Commands in a shipped image, started by Apptainer alone, with vLLM on the CPU."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from vllm_images.serving.engines.ports import free_port

MODELS = "/opt/vllm-images/models"
_ON_CPU = {"VLLM_IMAGES_CPU": "1", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


class Image:
    def __init__(self, user, sandbox):
        self.user, self.sandbox = user, sandbox

    def _command(self, argv, binds, env, verb):
        options = [f"--bind={bind}" for bind in (self.user.top, *binds)]
        options += [f"--env={name}={value}" for name, value in (_ON_CPU | env).items() if value]
        return ["apptainer", verb, *options, *map(str, (self.sandbox, *argv))]

    def run(self, *argv, binds=(), verb="exec", **env):
        """A variable that is given as None is not set."""
        return self.user.apptainer(*self._command(argv, binds, env, verb)[1:])

    @contextmanager
    def started(self, *argv, binds=(), verb="exec", **env):
        """Yields the process, whose `log` is a file. Nothing that it starts outlives it."""
        log = self.user.folder() / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self._command(argv, binds, env, verb),
                env=os.environ | self.user.env,
                cwd=self.user.top,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def serving(self, model, *flags, **options):
        """The same for a server that is ready, at `url`."""
        port = free_port()
        address = ("--host", "127.0.0.1", "--port", port, "--served-model-name", "model")
        with self.started("vllm", "serve", model, *address, *flags, **options) as process:
            while "Application startup complete" not in process.log.read_text():
                assert process.poll() is None, process.log.read_text()[-6000:]
                time.sleep(0.2)
            process.url = f"http://127.0.0.1:{port}/v1"
            yield process
