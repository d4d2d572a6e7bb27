"""The ways to start vLLM that are compared, all on the image's own packages."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from startup.folders import PORTABLE
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.quick import without_compilation

# Without these, vLLM would want a compiler or a download that an install by uv lacks.
_NEEDED_OFFLINE = (
    *("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_FLASHINFER_MOE_FP4", "VLLM_USE_DEEP_GEMM"),
    *("VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER", "VLLM_NO_USAGE_STATS"),
)
_NO_SETTINGS = ("PATH", "LANG", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CUDA_HOME", "PYTHONUNBUFFERED")


@dataclass(frozen=True)
class Side:
    name: str
    command: list[str]
    env: dict[str, str]
    cache: Path
    flags: tuple[str, ...] = ()


def baseline(work: Path) -> Side:
    """vLLM with its own defaults."""
    home = work / "baseline"
    (home / "tmp").mkdir(parents=True)
    kept = (*_NEEDED_OFFLINE, *_NO_SETTINGS, "CUDA_VISIBLE_DEVICES")
    env = {name: os.environ[name] for name in kept if name in os.environ}
    env |= {"HOME": str(home), "TMPDIR": str(home / "tmp"), "HF_HUB_OFFLINE": "1"}
    env |= {"VLLM_IMAGES_FAST_START": "0"}
    return Side("baseline", [f"{sys.prefix}/bin/vllm"], env, home)


def without_bytecode(side: Side) -> Side:
    """As uv installs the packages: with no bytecode but the standard library's."""
    env = side.env | {"PYTHONPYCACHEPREFIX": str(side.cache / "bytecode")}
    compile_all = [sys.executable, "-m", "compileall", "-qq", "-j0", sysconfig.get_path("stdlib")]
    subprocess.run(compile_all, env=env, check=True)
    return replace(side, env=env)


def ours(work: Path) -> Side:
    cache = Path(os.environ["VLLM_CACHE_ROOT"]).parent
    if not cache.is_relative_to(PORTABLE) or _files(cache):
        sys.exit(f"This empties the compile cache, so mount an empty folder on {PORTABLE}.")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_IMAGES_SITE_CACHE": str(work / "site")}
    return Side("image", ["/opt/vllm-images/bin/entrypoint", "vllm"], env, cache)


def quick(side: Side) -> Side:
    arguments, env = without_compilation(Arguments(), metadata.version("vllm"))
    return replace(side, name="quick", env=side.env | env, flags=tuple(arguments.words))


def move_to_fresh_node(side: Side) -> None:
    """Leave of the cache only the file that `warm --save` writes, in a site's store."""
    saved = Path(side.env["VLLM_IMAGES_SITE_CACHE"], "compile/saved", side.cache.parent.name)
    saved.mkdir(parents=True)
    with tarfile.open(saved / "model.tar.gz", "w:gz", compresslevel=1, dereference=True) as archive:
        for file in _files(side.cache):
            archive.add(file, str(file.relative_to(PORTABLE)))
    shutil.rmtree(side.cache)


def evict(*folders: Path) -> None:
    os.sync()  # pages that are still to be written stay
    for folder in (Path(sys.prefix), Path("/usr"), *folders):
        for file in _files(folder):
            with contextlib.suppress(OSError), file.open("rb", 0) as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _files(folder: Path) -> list[Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [file for file in found if not file.is_symlink() and file.is_file()]
