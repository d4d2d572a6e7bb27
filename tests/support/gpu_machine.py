"""The tool's commands on this machine's GPU, which several tests use at once."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import chat
from support.cli import run_cli
from support.servers import serving
from support.stand_in import wait_for, write_program
from vllm_images.serving.engines.ports import free_port

PATIENCE = 1800
# vLLM would otherwise take the whole GPU.
_A_SHARE = ("--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "300000000")
# NCCL takes two ranks on one GPU only if they seem to be on two hosts.
_PBSDSH = """
exec env -i PATH="$PATH" HOME="$HOME" NCCL_HOSTID="node-$2" "${@:4}"
"""


@dataclass(frozen=True)
class Machine:
    target: str
    engine: str
    cpu: bool
    folder: Path

    @property
    def image(self):
        return [self.target, "--engine", self.engine]

    @property
    def share(self):
        return [] if self.cpu else list(_A_SHARE)

    def run(self, command, *arguments, **options):
        """Returns what it printed."""
        device = ["--cpu"] * (self.cpu and command != "smoke")
        words = (command, *self.image, *device, *arguments)
        done = run_cli(*words, cwd=self.folder, timeout=PATIENCE, **options)
        assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-20_000:]
        return done.stdout

    def serving(self, model, *options, flags=None, env=None):
        words = ("--model", model, "--port", free_port(), *options)
        flags = self.share if flags is None else flags
        return serving((self.image, env or {}, self.folder), *words, "--", *flags, cpu=self.cpu)

    @contextmanager
    def job(self, *arguments, nodes=1):
        """Runs the PBS script that `job` writes, with each node at a loopback address."""
        script = self.run("job", "--scheduler", "pbs", "--nodes", nodes, *arguments)
        (self.folder / "job.sh").write_text(script)
        # Ray would take the machine's outer address in place of 127.0.0.1.
        (self.folder / "nodes").write_text("".join(f"127.0.0.{n + 2}\n" for n in range(nodes)))
        write_program(self.folder / "bin", "pbsdsh", _PBSDSH)
        number = str(free_port())  # the script derives a port from it
        env = {"PBS_JOBID": number, "PBS_NODEFILE": str(self.folder / "nodes")}
        env |= {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "NCCL_HOSTID": "node-0"}
        with (self.folder / "job.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                ["bash", self.folder / "job.sh"], env=os.environ | env, **streams
            )
        try:
            yield Job(process, self.folder / f"vllm-job-{number}")
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(120)


@dataclass(frozen=True)
class Job:
    process: subprocess.Popen
    folder: Path

    @property
    def log(self):
        return (self.folder.parent / "job.log").read_text(errors="replace")

    def answers(self, model):
        address = self.folder / "address"
        wait_for(lambda: address.exists() or self.process.poll() is not None, PATIENCE)
        assert address.exists(), self.log[-20_000:]
        key = (self.folder / "api-key").read_text().strip()
        return chat.answers(chat.client(f"{address.read_text().split()[1]}/v1", key), model)


def answers(ready):
    return chat.answers(chat.client_of(ready), ready["model"])


def vllm_version(machine):
    code = "import importlib.metadata as m, json; print(json.dumps(m.version('vllm')))"
    version = json.loads(machine.run("run", "--", "python", "-c", code))
    return tuple(map(int, version.split(".")[:2]))
