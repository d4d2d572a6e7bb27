"""The machine that a stack is judged for: as the user describes it, or as NVML reports it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_images.errors import BadInput
from vllm_images.hardware.cuda import cuda_of_driver, driver_for
from vllm_images.hardware.facts import dotted, numbers
from vllm_images.hardware.gpus import Gpu, parse_gpu
from vllm_images.hardware.kernels import capability_name
from vllm_images.hardware.platforms import native_architecture

__all__ = ["Driver", "Gpu", "Host", "detect_host", "parse_driver", "parse_gpu", "resolve_host"]

_DRIVER = re.compile(
    r"(?:(?:nvidia|smi|driver|cuda|version)[ :-]*)*[rv]?(\d{1,5}(?:\.\d{1,5}){0,3})(?:\.x+)?"
    r"(?:-server|-open|-\dubuntu[\d.~]*)*",  # as the driver's packages are named
    re.ASCII,
)
# Four digits in front are a name: 4090x2.
_COUNTED = re.compile(r"(\d{1,3}) ?[x×*] ?(.+)|(.+?)(?: ?[×*:]|(?<=[ \d])x) ?(\d{1,4})", re.I)  # noqa: RUF001
_GRAPHICS_DEVICES = Path("/sys/class/drm")
_MAKERS_BY_PCI_ID = {"0x1002": "AMD", "0x8086": "Intel"}


@dataclass(frozen=True)
class Driver:
    branch: int
    """570 for 570.124.06."""
    version: str

    def __str__(self) -> str:
        cuda = cuda_of_driver(self.branch)
        return f"{self.version} (CUDA {dotted(cuda)})" if cuda else self.version


@dataclass(frozen=True)
class Host:
    """None stands for what is not known."""

    driver: Driver | None = None
    gpu: Gpu | None = None
    gpus: int | None = None
    arm: bool = False

    def __str__(self) -> str:
        count = f"{self.gpus} x " if self.gpus and self.gpus > 1 else ""
        gpu = f"{count}{self.gpu}" if self.gpu else "any GPU"
        return f"{gpu}, " + (f"driver {self.driver}" if self.driver else "driver not known")

    def as_used(self, cpu: bool) -> "Host":
        """For a launch on the CPU, the GPUs and their driver do not count."""
        return Host(arm=self.arm) if cpu else self

    def to_json(self) -> dict[str, Any]:
        return {
            "driver": self.driver and self.driver.version,
            "gpu": self.gpu and self.gpu.name,
            "capability": self.gpu and capability_name(self.gpu.capability),
            "memory_gib": self.gpu and self.gpu.memory and round(self.gpu.memory, 1),
            "gpus": self.gpus,
            "arm": self.arm,
            "mig": bool(self.gpu and self.gpu.mig),
        }


def parse_driver(text: str) -> Driver:
    """A driver's version, or the CUDA version that nvidia-smi shows beside it."""
    match = _DRIVER.fullmatch(text.strip("\ufeff \t\r\n").lower())
    version = numbers(match[1]) if match else (0,)
    if len(version) == 1 and version[0] >= 9000:  # torch reports CUDA 12.8 as 12080
        version = (version[0] // 1000, version[0] % 1000 // 10)
    if match and 200 <= version[0] < 2000:
        return Driver(version[0], match[1])
    if 10 <= version[0] < 20 and (*version, 0)[1] < 10:
        branch = driver_for(version)
        return Driver(branch, str(branch))
    raise BadInput(
        f"{text[:80]!r} is not a driver version.",
        "Give what the first line of `nvidia-smi` shows: the driver (570.124.06 or 570) or its "
        "CUDA version (12.8).",
    )


def detect_host() -> Host:
    """This machine. With no NVIDIA driver, only its processor is known."""
    import pynvml

    host = Host(arm=native_architecture() == "arm64")
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return host
    try:
        host = replace(host, driver=parse_driver(pynvml.nvmlSystemGetDriverVersion()))
        devices = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # another job's GPU, or one that fell off the bus
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                devices += _visible(index, handle)
        return with_gpus(host, devices)
    except pynvml.NVMLError:
        return host
    finally:
        pynvml.nvmlShutdown()


def foreign_gpu_maker() -> str | None:
    """The maker of a GPU in this machine that is not NVIDIA's."""
    with suppress(OSError):
        ids = {file.read_text().strip() for file in _GRAPHICS_DEVICES.glob("render*/device/vendor")}
        return next((maker for pci_id, maker in _MAKERS_BY_PCI_ID.items() if pci_id in ids), None)
    return None


def _visible(index: int, handle: object) -> list[Gpu]:
    """The card, or its first MIG slice. NVML also lists what the scheduler has not granted."""
    import pynvml

    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", str(index)).split(",")]

    def named(device: object) -> bool:
        uuids = tuple(name for name in names if name.startswith(("GPU-", "MIG-")))
        return bool(uuids and pynvml.nvmlDeviceGetUUID(device).startswith(uuids))

    whole = str(index) in names or named(handle)
    card = _device(handle)
    sliced = wants_slice = any(name.startswith("MIG-") for name in names)
    places = 0
    with suppress(pynvml.NVMLError):  # most cards have no such mode
        sliced = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        places = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    if not sliced:
        return [card] * whole
    for number in range(places):
        with suppress(pynvml.NVMLError):  # an empty place, or another job's slice
            piece = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
            if whole or named(piece):
                memory = pynvml.nvmlDeviceGetMemoryInfo(piece).total / 2**30
                return [replace(card, memory=memory, mig=True)]
    return [replace(card, memory=None, mig=True)] * (whole or wants_slice)


def _device(handle: object) -> Gpu:
    import pynvml

    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30
    except pynvml.NVMLError:  # a GPU that shares the processor's memory, or a MIG parent
        memory = None
    return Gpu(pynvml.nvmlDeviceGetName(handle), major * 10 + minor, memory)


def with_gpus(host: Host, devices: list[Gpu]) -> Host:
    """Of mixed GPUs, the kind with the most memory: the others usually drive a display."""
    if not devices:
        return host
    best = max(devices, key=lambda gpu: (gpu.memory or 0, gpu.capability))
    alike = sum(gpu.name == best.name and not gpu.mig for gpu in devices)
    return replace(host, gpu=best, gpus=1 if best.mig else alike)


def resolve_host(
    driver: str | None, gpu: str | None, gpus: int | None = None, *, detect: bool = True
) -> Host:
    """What the flags say, and from NVML what they leave out. `gpu` may carry a count: `4xA100`."""
    if gpu and (match := _COUNTED.fullmatch(gpu.strip())):
        gpu, gpus = match[2] or match[3], gpus or int(match[1] or match[4]) or None
    given_driver = None if driver is None else parse_driver(driver)
    given_gpu = None if gpu is None else parse_gpu(gpu)
    here = detect_host() if detect and not (given_driver and given_gpu) else Host()
    if given_gpu:
        return Host(given_driver or here.driver, given_gpu, gpus, given_gpu.arm)
    return Host(given_driver or here.driver, here.gpu, gpus or here.gpus, here.arm)
