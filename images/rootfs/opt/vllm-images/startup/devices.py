"""The driver and its GPUs, from NVML, and which of them CUDA_VISIBLE_DEVICES selects."""

from __future__ import annotations

import ctypes
import signal
import threading
from typing import NamedTuple

from . import note

NVML = "libnvidia-ml.so.1"


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    capability: str


class Driver(NamedTuple):
    version: str
    gpus: list[Gpu]


def read_driver(patient: bool, library: str = NVML) -> Driver | None:
    """None if there is no driver, or if it hangs: the command may not need it at all."""
    answer: list[Driver | None] = []
    thread = threading.Thread(target=lambda: answer.append(_ask_nvml(library)), daemon=True)
    # The thread may outlive this call, and a signal for process 1 that reached it would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    thread.join(60 if patient else 1.5)
    if not answer:
        note("the NVIDIA driver is slow to answer; going on without checking it.")
    return answer[0] if answer else None


def _ask_nvml(library: str) -> Driver | None:
    try:
        nvml = ctypes.CDLL(library)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version, count = ctypes.create_string_buffer(96), ctypes.c_uint()
    failed = nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    gpus = [gpu for number in range(count.value) if (gpu := _read_gpu(nvml, number))]
    nvml.nvmlShutdown()
    return None if failed else Driver(version.value.decode(), gpus)


def _read_gpu(nvml: ctypes.CDLL, number: int) -> Gpu | None:
    handle = ctypes.c_void_p()
    if nvml.nvmlDeviceGetHandleByIndex_v2(number, ctypes.byref(handle)):
        return None  # another job's, on a shared node
    uuid, name = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
    nvml.nvmlDeviceGetName(handle, name, len(name))
    nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    return Gpu(number, uuid.value.decode(), name.value.decode(), f"{major.value}.{minor.value}")


def _find(gpus: list[Gpu], word: str) -> Gpu | None:
    # CUDA takes any prefix of a UUID that fits one GPU only.
    word = word.strip().lower()
    found = [
        gpu
        for gpu in gpus
        if word == str(gpu.number)
        or (word.startswith("gpu-") and gpu.uuid.lower().startswith(word))
    ]
    return found[0] if len(found) == 1 else None


def visible(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    if setting is None or setting.startswith("MIG-"):
        return gpus
    chosen = []
    for word in setting.split(","):
        gpu = _find(gpus, word)
        if gpu is None:
            break  # as CUDA does, at the first entry that names no GPU
        chosen.append(gpu)
    return chosen


def replace_uuids(env: dict[str, str], gpus: list[Gpu]) -> None:
    setting = env.get("CUDA_VISIBLE_DEVICES", "")
    if "GPU-" not in setting or setting.startswith("MIG-"):
        return
    chosen = visible(gpus, setting)
    if len(chosen) != len(setting.rstrip(",").split(",")):
        note(f"warning: gpu-uuid-visible-devices: not every GPU of {setting} is in the container.")
        return
    env["CUDA_VISIBLE_DEVICES"] = ",".join(str(gpu.number) for gpu in chosen)
    # NVML counts in bus order, and CUDA by default from the fastest GPU down.
    env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
