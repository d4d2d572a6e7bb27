"""Answer a dataset on this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_images.api.containers import runnable
from vllm_images.api.servers import plan_again, plan_here
from vllm_images.api.target import TargetLike, resolve
from vllm_images.core.findings import Finding
from vllm_images.core.workspace import Workspace
from vllm_images.diagnostics.explain.verdict import verdict
from vllm_images.errors import BadInput, MachineLacks
from vllm_images.node.batch.output import Output
from vllm_images.node.batch.progress import error_in
from vllm_images.node.batch.runner import DISK_IS_FULL, REFUSED
from vllm_images.serving.batches.batch import Batch, check_batch, prepare, write_output
from vllm_images.serving.batches.local import run_here
from vllm_images.serving.batches.request import BatchRequest, Sampling
from vllm_images.serving.container import Bind, run_options
from vllm_images.serving.launch import LaunchRequest
from vllm_images.serving.models.local_copies import Staging

_LOG_LINES_SHOWN = 30


@dataclass(frozen=True)
class BatchResult:
    output: Path
    rows: int
    answered: int
    """These include the rows that vLLM refused."""
    errors: int
    """The rows that vLLM refused, such as those that are longer than the context."""
    findings: Sequence[Finding] = ()
    """Why vLLM failed, if it did."""
    log: Sequence[str] = ()
    """Its last lines, if it failed."""

    @property
    def complete(self) -> bool:
        return self.answered == self.rows

    @property
    def record(self) -> Path:
        """The file that tells what made the answers."""
        return Output(self.output).record_file

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.output),
            "record": str(self.record),
            "rows": self.rows,
            "answered": self.answered,
            "errors": self.errors,
            "complete": self.complete,
            "findings": [finding.to_json() for finding in self.findings],
        }


def batch(
    target: TargetLike,
    model: str,
    input: Path,
    output: Path,
    workspace: Workspace | None = None,
    *,
    prompt: str | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
    json_schema: Path | None = None,
    limit: int | None = None,
    resume: bool = False,
    flags: Sequence[str] = (),
    gpus: int | None = None,
    replicas: int | None = None,
    cpu: bool = False,
    engine: str | None = None,
    parsers: bool = True,
    quick: bool = False,
    binds: Sequence[str | Bind] = (),
    env: Mapping[str, str | None] | None = None,
    check: bool = True,
    driver: str | None = None,
    gpu: str | None = None,
    dry_run: bool = False,
) -> BatchResult:
    """Answer each row of `input`, and write `output`. The arguments are the options of `batch`.

    If vLLM fails, the result is not `complete`, and `resume` does the rest.
    """
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        stop=tuple(stop),
        seed=seed,
        json_schema=json_schema,
    )
    asked = BatchRequest(
        input=input,
        output=output,
        prompt=prompt,
        system=system,
        sampling=sampling,
        limit=limit,
        resume=resume,
    )
    request = LaunchRequest(
        model=model,
        words=flags,
        gpus=gpus,
        replicas=replicas,
        prefer_replicas=True,
        cpu=cpu,
        key=False,
        parsers=parsers,
        quick=quick,
        options=run_options(binds, env),
        check=check,
        driver=driver,
        gpu=gpu,
    )
    target = resolve(target, workspace)
    # A model that is here is not updated, so that a batch resumes with the one it began with.
    staging = Staging(target.workspace, download=True, check=False, update=False)
    target, launch, host = plan_here(target, request, dry_run, replace(staging, dry_run=True))
    workspace, output = target.workspace, output.resolve()
    if dry_run:
        return BatchResult(output, check_batch(launch, asked, workspace).rows, 0, 0)
    if launch.needs_hub:
        check_batch(launch, asked, workspace)  # a bad row should cost no download
    launch = plan_again(target, request, staging)
    prepared, code, log = prepare(launch, asked, workspace, later=False), 0, list[str]()
    if prepared.left:
        code, log = run_here(prepared, runnable(target, engine, host=host), workspace)
    return _result(prepared, output, code, log)


def _result(prepared: Batch, output: Path, code: int, log: Sequence[str]) -> BatchResult:
    if code in (REFUSED, DISK_IS_FULL) and (error := error_in("\n".join(log))):
        raise (BadInput if code == REFUSED else MachineLacks)(*error)
    record = write_output(output) or {}
    result = BatchResult(output, prepared.rows, record.get("answered", 0), record.get("errors", 0))
    if result.complete:
        return result
    return replace(result, findings=verdict("\n".join(log)), log=log[-_LOG_LINES_SHOWN:])
