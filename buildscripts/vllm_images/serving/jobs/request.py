"""A job as the user asks for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_images.errors import BadInput
from vllm_images.serving.batches.request import BatchRequest
from vllm_images.serving.launch import LaunchRequest

# Slurm's default limit on an array.
MOST_SHARDS = 1000
USUAL_MAX_JOBS = 10


@dataclass(frozen=True, kw_only=True)
class JobRequest(LaunchRequest):
    """Its `words` may also be a command to run."""

    mode: str | None = None
    download: bool = False
    more_models: Sequence[str] = ()
    datasets: Sequence[str] = ()
    """With `more_models`, what a command loads besides `model`."""
    batch: BatchRequest | None = None
    shards: int = 1
    max_jobs: int | None = None
    sif: Path | None = None
    engine: str | None = None
    scheduler: str | None = None
    site: str | None = None
    account: str | None = None
    queue: str | None = None
    qos: str | None = None
    time: str = "1:00:00"
    nodes: int = 1
    gpu_type: str | None = None
    """The scheduler's name for the GPU."""
    cpus: int | None = None
    memory: str | None = None
    submit: bool = False
    dry_run: bool = False
    """Nothing is to be built, downloaded or submitted."""


def mode_of(request: JobRequest) -> str:
    has_command = bool(request.words) and not request.words[0].startswith("-")
    implied = "command" if has_command else "batch" if request.batch else "serve"
    mode = request.mode or implied
    fix = (
        "Give one of: --model M to serve; --model M --input FILE for a batch; --mode smoke; "
        "--mode warm --model M; or your own command after `--`."
    )
    if mode in ("serve", "batch", "warm") and not request.model:
        raise BadInput(f"A {mode} job needs --model.", fix)
    if (mode == "command") != has_command or (mode == "smoke" and request.words):
        takes = {"command": "a command", "smoke": "nothing"}.get(mode, "only vLLM's flags")
        raise BadInput(f"A {mode} job takes {takes} after `--`.", fix)
    if (mode == "batch") != bool(request.batch):
        raise BadInput("--input and --output belong to a batch job, which needs --input.", fix)
    if (request.max_jobs is not None or request.shards != 1) and mode != "batch":
        raise BadInput("--max-jobs and --shards belong to a batch job, which needs --input.", fix)
    if request.max_jobs is not None and request.max_jobs < 1:
        raise BadInput(f"--max-jobs is {request.max_jobs}.", "Give a whole number from 1 up.")
    if not 1 <= request.shards <= MOST_SHARDS:
        raise BadInput(f"--shards is {request.shards}.", f"Give 1 to {MOST_SHARDS}.")
    if (request.more_models or request.datasets) and mode != "command":
        raise BadInput(
            f"A {mode} job takes one --model, and no --dataset.",
            "Those are for your own command after `--`. A batch reads its rows from --input.",
        )
    if request.download and not (request.model or request.more_models or request.datasets):
        raise BadInput("--download needs --model or --dataset.", "Name what the job will load.")
    for option, given in (("--replicas", request.replicas), ("--quick", request.quick)):
        if given and mode in ("command", "smoke"):
            raise BadInput(f"A {mode} job has no {option}.", fix)
    if request.cpu and request.gpus:
        raise BadInput("--cpu and --gpus exclude each other.", "Leave one of them out.")
    return mode
