"""Stand-ins for what a cluster has and a test machine lacks, and helpers for job scripts."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from support.cli import run_cli
from vllm_images.core import shipped

TOP = shipped.ROOTFS / "opt/vllm-images"
MODEL = TOP / "models/dense"
AWKWARD = "a b,c 'd' \"e\" $(touch pwned) `touch pwned` ü"

_APPTAINER = r"""
[ "$1" = exec ] || exit 0
while [ "$1" != /opt/vllm-images/bin/entrypoint ]; do shift; done
shift
for name in "${!APPTAINERENV_@}"; do export "${name#APPTAINERENV_}=${!name}"; done
exec "$@"
"""
# As in PBS, the task gets none of the caller's variables, and its exit code is lost.
_PBSDSH = """
node=$(sed -n "$(($2 + 1))p" "$PBS_NODEFILE")
env -i PATH="$PATH" ON_NODE="$node" "${@:4}"
exit 0
"""


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def write_program(folder, name, body):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\n{body}\n")
    (folder / name).chmod(0o755)


def cluster_path(folder):
    """A PATH whose `apptainer` runs its command right here."""
    programs = {
        "apptainer": _APPTAINER,
        "pbsdsh": _PBSDSH,
        "mpiexec": 'ON_NODE=$(cat "$4") exec "${@:7}"',
        "ssh": 'ON_NODE=$3 exec bash -c "$4"',
        "nvidia-smi": "printf 'NVIDIA A100-SXM4-40GB, 570.124.06, 8.0, 40960 MiB\\n%.0s' 1 2 3 4",
        "vllm": f'exec {sys.executable} {Path(__file__).with_name("fake_vllm.py")} "$@"',
        "explain": f'exec {sys.executable} -m vllm_images explain "$@"',
    }
    for name, body in programs.items():
        write_program(folder, name, body)
    return f"{folder}:{os.environ['PATH']}"


def unpacked_image(folder, vllm="0.19.1"):
    """As much of an unpacked SIF as `job` reads."""
    (folder / ".singularity.d").mkdir(parents=True)
    labels = {"target": "mine", "digest": "sha256:" + "ab" * 32, "vllm": vllm}
    labels = {f"vllm-images.{name}": value for name, value in labels.items() if value}
    (folder / ".singularity.d/labels.json").write_text(json.dumps(labels))
    return folder


def job_script(folder, *arguments, **options):
    done = run_cli("job", *arguments, cwd=folder, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def vllm_arguments(log):
    return next(json.loads(line[5:]) for line in log.splitlines() if line.startswith("ARGV "))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def logged(path, text):
    return lambda: path.exists() and text in path.read_text()


def processes_with(marker):
    """The ids of the processes whose command line holds `marker`."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.fsencode(marker) in file.read_bytes():
                found.append(int(file.parent.name))
        except OSError:
            continue
    return found
