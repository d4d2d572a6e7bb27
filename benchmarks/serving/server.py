"""A side's `vllm serve`, with the times of its start and its speed."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmarks.serving.sides import Side
from vllm_images.serving.engines.phases import Phases

LOADS = (1, 32, 256)
_LENGTH = 128  # of a prompt, and of an answer
_TRIES = 5  # Triton compiles a kernel in whichever try first has its shape
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    port: int
    phases: Phases

    def is_healthy(self) -> bool:
        with contextlib.suppress(OSError), _DIRECT.open(self._url("health"), timeout=1):
            return True
        return False

    def complete(self, prompts: list[list[int]], count: int, **sampling: float) -> list[list[int]]:
        """vLLM makes a request of each prompt."""
        body = {"model": "model", "prompt": prompts, "max_tokens": count, **sampling}
        request = urllib.request.Request(
            self._url("v1/completions"),
            json.dumps(body | {"ignore_eos": True, "return_token_ids": True}).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(request) as response:
            return [choice["token_ids"] for choice in json.load(response)["choices"]]

    def speeds(self) -> dict[int, int]:
        """Generated tokens a second, by the number of requests at once, in the best try."""
        chance = random.Random(0)

        def speed(load: int) -> int:
            prompts = [chance.choices(range(10, 250), k=_LENGTH) for _ in range(load)]
            began = time.monotonic()
            answers = self.complete(prompts, _LENGTH, temperature=0)
            return round(sum(map(len, answers)) / (time.monotonic() - began))

        return {load: max(speed(load) for _ in range(_TRIES)) for load in LOADS}

    def _url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.port}/{path}"


@contextlib.contextmanager
def running(
    side: Side, arguments: list[str], log: Path, until: str | None = None
) -> Iterator[Server]:
    """The block begins when the server is healthy, or else when the phase `until` has ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:  # an image cannot import `ports`
        server = Server(free.getsockname()[1], Phases())
    address = ("--host", "127.0.0.1", "--port", str(server.port), "--served-model-name", "model")
    process = subprocess.Popen(
        [*side.command, "serve", *arguments, *side.flags, *address],
        env=side.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    reader = threading.Thread(target=_follow, args=(process.stdout, server.phases, log))
    reader.start()
    try:
        while not (until in server.phases.seconds if until else server.is_healthy()):
            if not reader.is_alive():
                sys.exit(f"The server ended during {server.phases.current}. Its log is {log}.")
            time.sleep(0.05)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join()


def _follow(output: IO[bytes], phases: Phases, log: Path) -> None:
    with output, log.open("wb", 0) as copy:
        for line in output:
            phases.read(line.decode(errors="replace"))
            copy.write(line)


def ratios(speeds: dict[int, int], baseline: dict[int, int]) -> dict[int, float]:
    return {load: round(speeds[load] / baseline[load], 3) for load in LOADS}
