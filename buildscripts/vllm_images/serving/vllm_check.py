"""Asks the image's own vLLM whether it takes a launch, on a machine with no GPU."""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from click import unstyle

from vllm_images.core.secrets import is_secret
from vllm_images.core.store import digest_of, hex_of
from vllm_images.core.workspace import Workspace
from vllm_images.hardware.gpus import Gpu
from vllm_images.node import check_launch
from vllm_images.node.check_launch import ACCEPTED, MARK, NOT_RUN, REFUSED
from vllm_images.serving.container import Runnable, RunOptions
from vllm_images.serving.engines import detect
from vllm_images.serving.engines.command import invocation, passes_through
from vllm_images.serving.engines.process import started
from vllm_images.serving.engines.runtimes import PYXIS, SIF_ENGINES
from vllm_images.serving.launch import Launch
from vllm_images.serving.named_files import Places

FOLDER = "checks"
"""In the store."""
_MOST_SECONDS = 120  # a cold shared file system is slow
_USUAL_GPU = Gpu("H100", 90, 80)
# A login node often limits each user's threads.
_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}
_PATH = re.compile(r'^/.*|(?<==)/.*|(?<=")/[^"]*')


@dataclass(frozen=True)
class Verdict:
    outcome: str
    """ACCEPTED, REFUSED or NOT_RUN."""
    message: str = ""
    """vLLM's words, or why it was not asked."""


@dataclass(frozen=True)
class Container:
    """As the job will start it."""

    image: Runnable
    options: RunOptions
    engine_flags: Sequence[str] = ()


def check_with_vllm(
    launch: Launch, container: Container, gpu: Gpu | None, workspace: Workspace
) -> Verdict:
    """A verdict is kept until the image, the flags, the variables or a named file changes."""
    if launch.needs_hub:
        return Verdict(NOT_RUN, "a part of the model is not downloaded")
    if not os.path.exists(container.image.image):
        return Verdict(NOT_RUN, f"{container.image.image} does not exist yet")
    question = {
        "words": [launch.model.argument, *launch.arguments.words],
        "gpu": _described(gpu, launch.gpus) if launch.gpus else None,
    }
    key = hex_of(digest_of(json.dumps([question, *_circumstances(launch, container)]).encode()))
    record = workspace.store.root / FOLDER / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        outcome, message = json.loads(record.read_bytes())
        if outcome in (ACCEPTED, REFUSED):
            return Verdict(outcome, str(message))
    verdict = ask_vllm(question, container, workspace)
    if verdict.outcome != NOT_RUN:
        with suppress(OSError):  # the store may be full or read-only
            workspace.store.write(record, json.dumps([verdict.outcome, verdict.message]).encode())
    return verdict


def _described(gpu: Gpu | None, count: int) -> dict[str, Any]:
    shown = gpu or _USUAL_GPU
    return {
        "name": shown.name,
        "capability": shown.capability,
        "memory": int((shown.memory or 80) * 2**30),
        "count": count,
        "known": gpu is not None,
    }


def _circumstances(launch: Launch, container: Container) -> Iterator[object]:
    image, options = container.image, container.options
    yield Path(check_launch.__file__).read_text(encoding="utf-8")
    yield image.digest or _stamp(Path(image.image))
    names = sorted({*filter(passes_through, os.environ), *options.env})
    values = {name: options.env.get(name) or os.environ.get(name, "") for name in names}
    yield {name: value for name, value in values.items() if not is_secret(name, value)}
    places = Places(options.binds, strict=False)
    texts = [launch.model.argument, *(v for one in launch.arguments.options for v in one.values)]
    for name in (name for text in texts for name in _PATH.findall(text)):
        with suppress(OSError, ValueError):  # it only looks like a path
            if path := places.locate(name):
                yield [_stamp(file) for file in (sorted(path.glob("*")) or [path])]


def _stamp(path: Path) -> tuple[str, int, int] | str:
    """A folder's own times are left out, since they change with every log that is put there."""
    if not path.is_file():
        return str(path)
    status = path.stat()
    return str(path), status.st_size, status.st_ctime_ns


def ask_vllm(question: dict[str, Any], container: Container, workspace: Workspace) -> Verdict:
    """Whatever goes wrong here is NOT_RUN: only vLLM refuses."""
    image, options = container.image, container.options
    engine = "enroot" if image.engine == PYXIS else image.engine
    if not (status := detect.status(engine)).works:
        return Verdict(NOT_RUN, f"{engine} does not run here ({status.detail})")
    must_mount = engine in SIF_ENGINES and os.path.isfile(image.image)
    if must_mount and not detect.apptainer_can_mount(engine):
        return Verdict(NOT_RUN, f"{engine} cannot mount a SIF here")
    binds = [bind for bind in options.binds if bind.source.exists()]  # others are the nodes' own
    options = replace(options, binds=binds, env={**options.env, **_ENV}, gpus=False, stdin=True)
    argv = ["python", "-P", "-", json.dumps(question)]
    call = invocation(replace(image, engine=engine), argv, options)
    if image.engine in SIF_ENGINES:
        call = replace(call, argv=[*call.argv[:2], *container.engine_flags, *call.argv[2:]])
    workspace.progress.note("Asking vLLM to check the launch, which takes about 15 s.")
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        with started(call, **streams) as process:
            output = process.communicate(Path(check_launch.__file__).read_bytes(), _MOST_SECONDS)[0]
    except subprocess.TimeoutExpired:
        return Verdict(NOT_RUN, f"it gave no answer in {_MOST_SECONDS} s")
    except OSError as error:
        return Verdict(NOT_RUN, f"{engine} did not start ({error.strerror})")
    log = unstyle(output.decode(errors="replace")).strip()
    with suppress(ValueError, TypeError):
        outcome, message = json.loads(log.rpartition(MARK)[2].partition("\n")[0])
        return Verdict(outcome, f"it broke here ({message})" if outcome == NOT_RUN else message)
    last_line = log.rpartition("\n")[2]
    return Verdict(NOT_RUN, f"it broke here ({last_line or f'exit code {process.returncode}'})")
