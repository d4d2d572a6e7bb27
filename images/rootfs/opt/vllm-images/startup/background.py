"""Work that goes on beside the server, in a process of its own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable


def detach(work: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            if os.fork() == 0:  # a grandchild, as vLLM knows of no child to wait for
                nothing = os.open(os.devnull, os.O_RDWR)
                for stream in range(3):  # or a pipe to the log would stay open
                    os.dup2(nothing, stream)
                work()
        finally:
            os._exit(0)


def is_alive(process: int) -> bool:
    return os.path.exists(f"/proc/{process}/cwd")  # which a process loses as it ends
