"""The image's Debian and some wheels, as a place in which a package's own code may run."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from itertools import islice
from pathlib import Path

from vllm_images.core.files import canonical_json, human_size
from vllm_images.core.formats import spans
from vllm_images.core.formats.alternatives import link_alternatives
from vllm_images.core.formats.deb import MERGED_USR, Tree
from vllm_images.core.formats.tar import MTIME, Entry, symlink
from vllm_images.core.formats.wheel import PYTHON, VENV, bare_environment, install, site_packages
from vllm_images.core.secrets import hide_secrets
from vllm_images.core.store import digest_of
from vllm_images.core.workspace import Workspace
from vllm_images.errors import MachineLacks
from vllm_images.hardware.ldcache import loader_cache
from vllm_images.hardware.platforms import native_architecture
from vllm_images.stacks.audit.toolkit import (
    COMPILER,
    CUDA_HOME,
    DRIVER_HEADER,
    read_toolkit,
    toolkit_files,
)
from vllm_images.stacks.fetch.downloads import download_all, downloads
from vllm_images.stacks.fetch.unpacked import unpacked
from vllm_images.stacks.interpreter import install_python
from vllm_images.stacks.lockfile import Lock, Wheel
from vllm_images.stacks.source import enter

_SETTINGS = {
    "PATH": f"/{VENV}/bin:/usr/bin:/usr/sbin:/{CUDA_HOME}/bin",
    "HOME": "/tmp",
    "USER": "builder",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPYCACHEPREFIX": f"/{VENV}/bytecode",
    "SOURCE_DATE_EPOCH": str(MTIME),
}
_WITH_TOOLKIT = {
    "CUDA_HOME": f"/{CUDA_HOME}",
    # torch would ask the GPU, and there is none. Each also serves the later ones of its generation.
    "TORCH_CUDA_ARCH_LIST": "7.5 8.0 9.0 10.0 12.0",
}
_LOG_END = 64_000
# As gcc and nvcc write one.
_COMPILER_ERROR = re.compile(r"\S+(:\d+|\(\d+\)): (fatal |catastrophic )?error: ")
_ERRORS_KEPT = 5
_UNPACKED_PER_BYTE = 3
_SLOW_TO_INSTALL = 100 << 20
_SECONDS_BETWEEN_NOTES = 30.0


class Failed(Exception):
    """A command of the build failed. The message is the end of its log."""

    def __init__(self, end: str, compiler_errors: Sequence[str]) -> None:
        super().__init__(end)
        self.compiler_errors = compiler_errors


class Sandbox:
    """`work` is an empty folder. The lock's wheels are not used. `title` names what is built."""

    def __init__(self, lock: Lock, workspace: Workspace, work: Path, title: str) -> None:
        self._title = title
        self._lock = lock
        self._workspace = workspace
        self._work = work
        self._installed: Sequence[Wheel] | None = None

    def install(self, wheels: Sequence[Wheel]) -> None:
        if wheels == self._installed:
            return
        lock, store = self._lock, self._workspace.store
        files, size = download_all(lock, self._workspace, wheels), sum(w.size for w in wheels)
        store.require_space(_UNPACKED_PER_BYTE * size, "a build from source")
        if size > _SLOW_TO_INSTALL:
            self._note(f"installing what its build needs ({human_size(size)})")
        entries = list(bare_environment(lock.python, lock.python_prefix))
        for wheel, file in zip(wheels, files, strict=True):
            entries += install(file, wheel.name, lock.python).entries([])
        if any(wheel.name == COMPILER for wheel in wheels):
            entries += _toolkit(entries, lock)
        _write(entries, _emptied(self._work / "venv"))
        self._installed = wheels

    def run(self, tree: Path, folder: str, words: Sequence[str], env: Mapping[str, str]) -> Path:
        """Run hooks.py in `folder` of a new copy of `tree`, and return the folder that it wrote."""
        work, root = self._work, self._root
        _emptied(work / "tmp")
        (out := _emptied(work / "build") / "out").mkdir()
        shutil.copytree(tree, work / "build/source", symlinks=True)
        shutil.copy(Path(__file__).with_name("hooks.py"), work / "build")
        toolkit = _WITH_TOOLKIT if (work / "venv/cuda").is_symlink() else {}
        jobs = {"MAX_JOBS": str(self._workspace.workers)}
        settings = {**_SETTINGS, **toolkit, **jobs, **env, **self._lock.env}
        lines = (f"{name}={value}" for name, value in settings.items())
        (work / "build/environment").write_text("\0".join(lines), "utf-8")
        command = ["/usr/bin/env", "-C", f"source/{folder}", PYTHON, "-P", "/build/hooks.py"]
        with (work / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-IS", enter.__file__, root, work, *command, *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        status, end = self._wait(process, work / "log"), _end_of(work / "log")
        if status == enter.REFUSED:
            raise MachineLacks(
                f"Building from source needs user namespaces, and here: {end.strip()}.",
                "Allow them (on Ubuntu, `sysctl kernel.apparmor_restrict_unprivileged_userns=0`), "
                "or build on another machine and bring the image with `publish` or `sif`.",
            )
        if status:
            end += "" if status == 1 else "\nIt was killed or crashed."
            raise Failed(end, _compiler_errors(work / "log"))
        return out

    def _wait(self, process: "subprocess.Popen[bytes]", log: Path) -> int:
        """A build may take hours, so say now and then how far it is."""
        start = time.monotonic()
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_SECONDS_BETWEEN_NOTES)
                elapsed = timedelta(seconds=round(time.monotonic() - start))
                self._note(f"building for {elapsed}. {_position(_end_of(log))}".strip())
        finally:
            process.kill()
            process.wait()

    def _note(self, message: str) -> None:
        self._workspace.progress.note(f"{self._title}: {message}")

    @cached_property
    def _root(self) -> Path:
        lock = self._lock
        if lock.platform.architecture != native_architecture():
            raise MachineLacks(
                f"Building from source for {lock.name} needs {lock.platform.processor.title} "
                "Linux, because it runs the image's own compiler.",
                "Do it on such a machine, or ask for a version that has a wheel.",
            )
        key = digest_of(canonical_json(["sandbox", [package.sha256 for package in lock.base]]))
        return unpacked(key, self._workspace.store, self._fill)

    def _fill(self, root: Path) -> None:
        self._workspace.progress.note("Unpacking the image's compiler")
        tree = Tree(root)
        with downloads(self._lock, self._workspace, self._lock.base) as fetcher:
            packages = [tree.unpack(fetcher.get(deb)) for deb in self._lock.debs]
            install_python(tree, self._lock, fetcher.get)
        for name, folder in MERGED_USR.items():
            if folder in tree.entries and name not in tree.entries:
                (root / name).symlink_to(folder)
        link_alternatives(tree, packages)
        (root / "etc/ld.so.cache").write_bytes(loader_cache(tree, self._lock.platform))
        (root / "etc/passwd").write_text(f"builder:x:{enter.USER}:{enter.USER}::/tmp:/bin/sh\n")
        for folder in (*enter.PLACES.values(), "dev/shm", "proc", "usr/local"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        for device in enter.DEVICES:
            (root / "dev" / device).touch()
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            (root / "dev" / name).symlink_to(f"fd/{number}")
        (root / "dev/fd").symlink_to("../proc/self/fd")
        (root / CUDA_HOME).symlink_to(f"../../{VENV}/cuda")


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_END, 0))
        return file.read().decode(errors="replace")


def _compiler_errors(log: Path) -> list[str]:
    """The first ones, which the warnings of a parallel build leave far from the log's end."""
    with log.open(encoding="utf-8", errors="replace") as lines:
        return list(islice(filter(_COMPILER_ERROR.match, map(str.strip, lines)), _ERRORS_KEPT))


def _position(log: str) -> str:
    """The last count that Ninja or Make printed, or else the last line."""
    if counts := re.findall(r"^\[ *(\d+/\d+|\d+%)\]", log, re.MULTILINE):
        return f"It is at {counts[-1]}."
    return hide_secrets(log.strip().rpartition("\n")[2])[:100]


def _toolkit(entries: Sequence[Entry], lock: Lock) -> Iterable[Entry]:
    site = site_packages(lock.python)
    paths = {entry.path.removeprefix(f"{site}/"): entry for entry in entries}
    for header in list(filter(DRIVER_HEADER.fullmatch, paths))[:1]:
        cuda = header.split("/")[1].removeprefix("cu")
        if toolkit := read_toolkit([COMPILER], {header: spans.read(paths[header])}, cuda):
            libraries = [path for path in paths if ".so" in path]
            yield symlink(f"{VENV}/cuda", f"/{site}/{toolkit.folder}")
            yield from toolkit_files(toolkit, libraries, lock.platform)


def _write(entries: Iterable[Entry], venv: Path) -> None:
    # Links last, so that no file is written through one.
    for entry in sorted(entries, key=lambda entry: entry.kind == tarfile.SYMTYPE):
        path = venv / entry.path.removeprefix(f"{VENV}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.link:
            if not os.path.lexists(path):
                path.symlink_to(entry.link)
            continue
        with path.open("wb") as file:
            file.writelines(plain for _, plain in spans.chunks(entry))
        path.chmod(entry.mode)


def _emptied(folder: Path) -> Path:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    return folder
