"""Work that goes on beside the server, in a process of its own, and that ends with the server.

Apptainer and Enroot have no PID namespace, whose end would see to that.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

_POLL_SECONDS = 0.05


def detach(work: Callable[[], object]) -> None:
    server = os.getpid()
    with contextlib.suppress(OSError):
        # A grandchild, as vLLM knows of no child to wait for.
        os.waitpid(_fork(lambda: _fork(lambda: _watch(work, server))), 0)


def _fork(function: Callable[[], object]) -> int:
    if child := os.fork():
        return child
    try:
        function()
    finally:
        os._exit(0)


def _watch(work: Callable[[], object], server: int) -> None:
    """It keeps the server's log open, so whoever reads that to its end knows the work is over."""
    os.setpgid(0, 0)
    worker = _fork(lambda: _silently(work))
    while not os.waitpid(worker, os.WNOHANG)[0]:
        if not os.path.exists(f"/proc/{server}/cwd"):  # which a process loses as it ends
            os.kill(worker, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)  # for what the work has started, such as ptxas


def _silently(work: Callable[[], object]) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    work()
