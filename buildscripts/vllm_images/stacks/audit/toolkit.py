"""Whether a stack's wheels add up to a CUDA toolkit, and the files that complete it."""

import posixpath
import re
from collections.abc import Container, Iterable, Iterator, Mapping

from vllm_images.core.formats.tar import Entry, symlink
from vllm_images.core.formats.wheel import site_packages
from vllm_images.hardware.facts import Toolkit
from vllm_images.hardware.platforms import Platform
from vllm_images.hardware.policy import stem
from vllm_images.stacks.audit.stub_library import stub_library

CUDA_HOME = "usr/local/cuda"
# From CUDA 13. The CUDA 12 wheel of a like name has ptxas alone.
COMPILER = "nvidia-cuda-nvcc"
COMPILER_PARTS = (COMPILER, "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-nvvm")
RUNTIME = "nvidia-cuda-runtime"
DRIVER_HEADER = re.compile(r"nvidia/cu\d+/include/cuda\.h")

_CALL = re.compile(rb"CUDAAPI\s+(cu\w+)\s*\(")
_RENAMED = re.compile(rb"^\s*#define\s+cu[A-Z]\w+\s+(?:__CUDA_API_PT..\()?(cu\w+)", re.M)
_PER_THREAD = re.compile(rb"__CUDA_API_(PT..)\((cu\w+)\)")


def matching_compiler(versions: Mapping[str, str]) -> list[str]:
    """The constraints that give nvcc the runtime's release of CUDA, if it has another.

    No metadata says that they must agree, but the headers refuse to compile otherwise.
    """
    if COMPILER not in versions or RUNTIME not in versions:
        return []
    release = ".".join(versions[RUNTIME].split(".")[:2])
    present = (versions[name] for name in COMPILER_PARTS if name in versions)
    if all(version.startswith(f"{release}.") for version in present):
        return []
    return [f"{name}=={release}.*" for name in COMPILER_PARTS]


def read_toolkit(
    packages: Container[str], sources: Mapping[str, bytes], torch_cuda: str | None
) -> Toolkit | None:
    folder = f"nvidia/cu{(torch_cuda or '').partition('.')[0]}"
    header = sources.get(f"{folder}/include/cuda.h")
    if COMPILER not in packages or header is None:
        return None
    calls = {*_CALL.findall(header), *_RENAMED.findall(header)}
    calls |= {name + b"_" + ending.lower() for ending, name in _PER_THREAD.findall(header)}
    return Toolkit(folder, b" ".join(sorted(calls)).decode())


def toolkit_files(
    toolkit: Toolkit, libraries: Iterable[str], platform: Platform
) -> Iterator[Entry]:
    """NVIDIA's wheels unpack into one folder, which lacks only what a linker looks for."""
    top = f"{site_packages(platform.python)}/{toolkit.folder}"
    yield symlink(f"{top}/lib64", "lib")
    for folder, name in map(posixpath.split, libraries):
        if folder == f"{toolkit.folder}/lib" and not name.endswith(".so"):
            yield symlink(f"{top}/lib/{stem(name)}.so", name)
    stub = stub_library("libcuda.so.1", toolkit.driver_calls.split(), platform)
    yield Entry(f"{top}/lib/stubs/libcuda.so", stub)
