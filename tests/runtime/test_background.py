"""Work beside the server ends with it, also where no PID namespace would see to that."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support.stand_in import TOP, processes_with, wait_for

# Each blocks on the pipe for longer than any test waits.
WORK = {
    "reading ahead": """
readahead.planned = lambda *_: iter([(pipe, 0, 1), (f"{pipe}.never", 0, 1)])
readahead.begin([], {})
""",
    "a compiler's own child": """
command = ["/bin/sh", "-c", 'cat "$0" "$0.never"; true', pipe]
precompile.planned = lambda *_: [command]
precompile.begin("", [], {})
""",
}


@contextmanager
def server(pipe, work):
    script = "import sys\nfrom startup import background, precompile, readahead\n"
    script += f"pipe = sys.argv[1]\n{work}\nprint('up', flush=True)\nsys.stdin.read()"
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-Bc", script, str(pipe)]
    try:
        with subprocess.Popen(command, cwd=TOP, start_new_session=True, **streams) as process:
            assert process.stdout.readline() == "up\n"
            yield process
    finally:
        for left in processes_with(str(pipe)):
            os.kill(left, signal.SIGKILL)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("end", [None, signal.SIGINT, signal.SIGKILL])
def test_work_that_is_stuck_ends_with_the_server(tmp_path, work, end):
    os.mkfifo(pipe := tmp_path / "pipe")
    os.mkfifo(f"{pipe}.never")
    with server(pipe, WORK[work]) as process:
        pipe.write_bytes(b"")  # which waits for the work to begin
        if end:
            os.killpg(process.pid, end)
        process.communicate(timeout=60)
        # `serve` returns at the end of the log, when no copy of the entrypoint may be left.
        assert not processes_with(f"sys.stdin.read()\0{pipe}")
        wait_for(lambda: not processes_with(str(pipe)), 20)


@pytest.mark.parametrize("work", ["int", "lambda: 1 / 0"])
def test_work_that_is_over_leaves_only_the_server(tmp_path, work):
    with server(tmp_path, f"background.detach({work})") as process:
        wait_for(lambda: processes_with(str(tmp_path)) == [process.pid])
        assert process.communicate(timeout=60)[0] == ""
    assert process.returncode == 0
