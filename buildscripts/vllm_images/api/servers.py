"""Serve a model on this machine."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_images.api.containers import runnable
from vllm_images.api.launches import choose_target, report_advisories, report_findings
from vllm_images.api.target import Resolved, TargetLike, resolve
from vllm_images.core.findings import Cause, Finding
from vllm_images.core.progress import SILENT
from vllm_images.core.workspace import Workspace
from vllm_images.diagnostics.explain.verdict import verdict
from vllm_images.errors import MachineLacks
from vllm_images.hardware.host import Host, resolve_host
from vllm_images.serving.container import Bind, run_options
from vllm_images.serving.cpu import machine_memory
from vllm_images.serving.engines.detect import host_has_gpu
from vllm_images.serving.engines.phases import Phases
from vllm_images.serving.engines.ports import reserved
from vllm_images.serving.engines.server import Server, render_server, server_with_key
from vllm_images.serving.engines.supervisor import supervise
from vllm_images.serving.launch import KEY, Launch, LaunchRequest, Nodes
from vllm_images.serving.models.errors import HubUnreachable, NoConfig
from vllm_images.serving.models.location import parse_model
from vllm_images.serving.pick.records import expected_host
from vllm_images.serving.planner import Setting, plan

if TYPE_CHECKING:  # the hub's client is slow to import
    from vllm_images.serving.models.local_copies import Staging


def serve(
    target: TargetLike,
    model: str,
    workspace: Workspace | None = None,
    ready: Callable[[Server], None] = lambda _: None,
    *,
    flags: Sequence[str] = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    gpus: int | None = None,
    replicas: int | None = None,
    cpu: bool = False,
    key: bool = True,
    engine: str | None = None,
    parsers: bool = True,
    quick: bool = False,
    binds: Sequence[str | Bind] = (),
    env: Mapping[str, str | None] | None = None,
    check: bool = True,
    driver: str | None = None,
    gpu: str | None = None,
) -> tuple[int, list[Finding]]:
    """Serve until vLLM ends. Returns its exit code and, if it failed, what its log shows.

    `ready` gets the server, with its `url` and its `key`.
    """
    target = resolve(target, workspace)
    request = LaunchRequest(
        model=model,
        words=flags,
        host=host,
        port=port,
        gpus=gpus,
        replicas=replicas,
        cpu=cpu,
        key=key,
        parsers=parsers,
        quick=quick,
        options=run_options(binds, env),
        check=check,
        driver=driver,
        gpu=gpu,
    )
    with prepared_server(target, request, engine) as server:
        return watch_server(server, target.workspace, lambda: ready(server))


@contextmanager
def prepared_server(
    target: Resolved, request: LaunchRequest, engine: str | None = None
) -> Iterator[Server]:
    """A server that is ready to start. Its port and its key last until the block ends."""
    target, launch, host = plan_here(target, request)
    with reserved(launch.address):
        if launch.needs_hub and not _downloads_its_own_way(launch):
            launch = _with_downloads(target, request, launch)
        launch = replace(launch, image=runnable(target, engine, host=host))
        with server_with_key(launch, target.workspace) as server:
            yield server


def preview_server(target: Resolved, request: LaunchRequest, engine: str | None = None) -> Server:
    """The server that would start, with nothing built. It may be for another machine."""
    target, launch, host = plan_here(target, request, dry_run=True)
    if launch.key:
        target.workspace.progress.note(f"This command needs {KEY} exported, or --no-key.")
    image = runnable(target, engine, dry_run=True, host=host)
    return render_server(replace(launch, image=image), target.workspace)


def plan_here(
    target: Resolved,
    request: LaunchRequest,
    dry_run: bool = False,
    staging: "Staging | None" = None,
) -> tuple[Resolved, Launch, Host]:
    """The chosen target, its launch on this machine, and the GPUs that it was checked for."""
    model, workspace = parse_model(request.model or ""), target.workspace
    if request.check and not (dry_run or request.cpu):
        _require_gpu(target)
    if request.cpu:
        host = resolve_host(None, None).as_used(cpu=True)
    else:
        host = expected_host(workspace, request.driver, request.gpu)
    if request.gpu:  # which may carry a count, as 4xA100 does
        request = replace(request, gpus=request.gpus or host.gpus)
    nodes = Nodes(memory=machine_memory() if request.cpu else None)
    target = choose_target(target, request, model, host, nodes)
    image = target.known()
    setting = Setting(image, target.lock_of(image), host, nodes, staging=staging)
    launch = plan(request, model, setting, workspace)
    report_findings(launch.findings, workspace.progress)
    report_advisories(launch, workspace.progress)
    return target, launch, host


def plan_again(target: Resolved, request: LaunchRequest, staging: "Staging") -> Launch:
    """The launch once `staging` has fetched its files. The first plan gave the notes."""
    quiet = replace(target, workspace=replace(target.workspace, progress=SILENT))
    return plan_here(quiet, request, staging=staging)[1]


def watch_server(
    server: Server, workspace: Workspace, ready: Callable[[], None], phases: Phases | None = None
) -> tuple[int, list[Finding]]:
    """Run until the server ends. Returns its exit code and, if it failed, what its log shows."""
    code, log = supervise(server, workspace.progress, ready, phases or Phases())
    return code, verdict(log) if code else []


def _downloads_its_own_way(launch: Launch) -> bool:
    """Whether the user has told vLLM where its files come from, or that it needs no weights."""
    variables = (name.startswith("HF_") and name != "HF_TOKEN" for name in launch.options.env)
    modelscope = {**os.environ, **launch.options.env}.get("VLLM_USE_MODELSCOPE")
    is_dummy = launch.arguments.value("--load-format") == "dummy"
    return bool(
        any(variables) or modelscope or is_dummy or launch.arguments.value("--download-dir")
    )


def _with_downloads(target: Resolved, request: LaunchRequest, launch: Launch) -> Launch:
    """Download on this machine, whose certificates and network a container may lack."""
    from vllm_images.serving.models.local_copies import Staging  # slow to import

    try:
        return plan_again(target, request, Staging(target.workspace, True, check=False))
    except (HubUnreachable, NoConfig):
        return launch  # vLLM uses what the cache has, or a token that only it was given


def _require_gpu(target: Resolved) -> None:
    """Ahead of all else, which may take minutes. An image that has no CUDA needs no GPU."""
    if host_has_gpu() or (target.kind != "spec" and not target.known().label("cuda")):
        return
    raise MachineLacks(
        f"{Cause.NO_GPU_VISIBLE}: This machine has no NVIDIA GPU.",
        "Add --cpu to run a small model on the processor. On a cluster's login node, "
        "`vllm-images job` runs it on a GPU node. --no-check goes on anyway.",
    )
