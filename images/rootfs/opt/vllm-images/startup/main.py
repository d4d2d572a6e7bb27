"""The entrypoint's steps, in order."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from . import command, compat, devices, folders, isolation, note, process, verdict

USAGE = """\
Give vLLM's flags to start its server, or a command to run:
  IMAGE --model Qwen/Qwen3-0.6B
  IMAGE python my_script.py
  IMAGE smoke"""


def main(requirements_file: str, arguments: list[str]) -> None:
    if not arguments:
        note(USAGE)
        sys.exit(2)
    with open(requirements_file, encoding="utf-8") as file:
        image = json.load(file)
    env = dict(os.environ)
    argv = command.expand(arguments)
    if argv is not arguments and "vllm" not in image["packages"]:
        note(f"{image['target']} has no vLLM to take {arguments[0]}. Give a command to run.")
        sys.exit(2)

    isolation.keep_host_out(env, image.get("env", {}))
    isolation.offer_mounted_driver(env)
    isolation.drop_absent_nccl_plugin(env)

    picks = env.pop("VLLM_IMAGES_PICKS", "")
    gpus = [] if env.get("VLLM_IMAGES_CPU") == "1" else _prepare_gpus(image, argv, env, picks)
    if image["hide_api_key"]:
        command.hide_api_key(argv, env)

    folders.prepare(env, image["target"], gpus, image.get("stack", ""))
    if argv[:2] == ["vllm", "serve"] and env.get("VLLM_IMAGES_FAST_START") != "0":
        from . import precompile, readahead  # their imports would slow every other command

        precompile.begin(image["packages"].get("vllm", ""), gpus, env)
        readahead.begin(argv, env)
    process.become(argv, env)


def _prepare_gpus(
    image: dict[str, Any], argv: list[str], env: dict[str, str], picks: str
) -> list[devices.Gpu]:
    """The GPUs that the command will see. This exits if the command cannot run on them."""
    nvml = isolation.find_library(devices.NVML, env) or devices.NVML
    patient = "GPU-" in env.get("CUDA_VISIBLE_DEVICES", "") or compat.is_mounted()
    driver = devices.read_driver(patient, nvml)
    gpus = devices.visible(driver.gpus if driver else [], env.get("CUDA_VISIBLE_DEVICES"))
    forward = compat.choose_library(env, image["support"], driver, gpus)
    if verdict.is_wanted(env):
        refusal = forward.refusal or (
            driver and verdict.refusal(image, driver.version, gpus, picks, forward.version)
        )
        if not (refusal or gpus) and image["support"].get("cuda") and _starts_engine(argv):
            libcuda = isolation.find_library(verdict.LIBCUDA, env) or verdict.LIBCUDA
            refusal = verdict.NO_GPU if verdict.cuda_finds_no_gpu(libcuda) else None
        if refusal:
            note(refusal)
            sys.exit(1)
    if driver and image["replace_uuids"]:
        devices.replace_uuids(env, driver.gpus)
    return gpus


def _starts_engine(argv: list[str]) -> bool:
    asks_for_help = any(word.partition("=")[0] in ("-h", "--help") for word in argv)
    return argv[:2] in (["vllm", "serve"], ["vllm", "run-batch"]) and not asks_for_help
