"""Plan a launch as `serve` does, name its image, and write it for another system."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_images.api.launches import choose_target, report_advisories, report_findings
from vllm_images.api.target import Resolved, TargetLike, resolve
from vllm_images.core import integrity
from vllm_images.core.workspace import Workspace
from vllm_images.errors import BadInput, Error
from vllm_images.hardware.host import resolve_host
from vllm_images.hardware.platforms import Platform
from vllm_images.images.registry.client import Client
from vllm_images.images.registry.image import find_image
from vllm_images.images.registry.pulled import image_lock, pulled_digest
from vllm_images.images.registry.reference import Reference, parse_reference, parse_repository
from vllm_images.serving.container import Bind, Runnable, run_options
from vllm_images.serving.cpu import machine_memory
from vllm_images.serving.engines import detect
from vllm_images.serving.engines.load import REPOSITORY
from vllm_images.serving.launch import Launch, Nodes
from vllm_images.serving.manifests import service
from vllm_images.serving.manifests.document import Deployment, render
from vllm_images.serving.manifests.service import DeployRequest, Format, Image
from vllm_images.serving.models.location import Model, parse_model
from vllm_images.serving.models.sources import load_model
from vllm_images.serving.named_files import Places
from vllm_images.serving.planner import Setting, plan
from vllm_images.stacks.lockfile import Lock


def deploy(
    target: TargetLike,
    model: str,
    workspace: Workspace | None = None,
    *,
    format: Format = "kubernetes",
    repo: str | None = None,
    name: str | None = None,
    user: int | None = None,
    volumes: Sequence[str] = (),
    cache_gib: int | None = None,
    plain_http: bool | None = None,
    flags: Sequence[str] = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    gpus: int | None = None,
    replicas: int | None = None,
    cpu: bool = False,
    parsers: bool = True,
    quick: bool = False,
    binds: Sequence[str | Bind] = (),
    env: Mapping[str, str | None] | None = None,
    check: bool = True,
    driver: str | None = None,
    gpu: str | None = None,
) -> Deployment:
    """A Kubernetes or Compose file that serves the model. It builds and starts nothing."""
    request = DeployRequest(
        format=format,
        repo=repo,
        name=name,
        user=user,
        volumes=volumes,
        cache_gib=cache_gib,
        plain_http=plain_http,
        model=model,
        words=flags,
        host=host,
        port=port,
        gpus=gpus,
        replicas=replicas,
        cpu=cpu,
        parsers=parsers,
        quick=quick,
        options=run_options(binds, env, must_exist=format == "compose"),
        check=check,
        driver=driver,
        gpu=gpu,
    )
    return write_deployment(resolve(target, workspace), request)


def write_deployment(target: Resolved, request: DeployRequest) -> Deployment:
    workspace, repo = target.workspace, parse_repository(request.repo) if request.repo else None
    volumes = list(service.parse_volumes(request.volumes))
    model = _model(request.model or "", volumes)
    service.checked_name(request.name, model)
    # Compose runs on this machine, unless it is told of another. A cluster's nodes are elsewhere.
    here = request.format == "compose" and not (request.driver or request.gpu)
    host = resolve_host(request.driver, request.gpu, detect=here)
    request = replace(request, gpus=request.gpus or (None if here else host.gpus))
    nodes = Nodes(memory=machine_memory() if here and request.cpu else None)
    target = choose_target(target, request, model, host, nodes)

    known, lock = _described(target, Platform("arm64" if host.arm else "amd64"), request)
    if lock:  # nothing here mounts NVIDIA's libraries for forward compatibility
        facts = {name: value for name, value in lock.facts.items() if name != "compat"}
        lock = lock.model_copy(update={"facts": facts})
    launch = plan(request, model, Setting(known, lock, host, nodes, volumes), workspace)
    report_findings(launch.findings, workspace.progress)
    report_advisories(launch, workspace.progress)

    image = _image(target, known, repo, request)
    described = service.describe(image, launch, _download_size(launch, workspace), request)
    if request.format == "kubernetes" and (on_nodes := described.host_paths):
        workspace.progress.note(
            f"note: {on_nodes[0].source} is a hostPath, so every node needs it and the "
            "namespace must allow that. --volume CLAIM:PATH mounts a claim instead."
        )
    return render(described, request.format)


def _model(text: str, volumes: Sequence[str]) -> Model:
    """One in a volume need not be on this machine."""
    model = parse_model(text, must_exist=False)
    return model if Places(elsewhere=volumes).is_provided(model.argument) else parse_model(text)


def _download_size(launch: Launch, workspace: Workspace) -> int:
    if launch.model.path is None:
        with suppress(Error):  # the launch's findings have reported it
            revision = launch.arguments.value("--revision")
            return load_model(launch.model.name, workspace.offline, revision).weight_bytes
    return 0


def _described(
    target: Resolved, platform: Platform, request: DeployRequest
) -> tuple[Runnable, Lock | None]:
    """Of a reference that was not pulled, only the registry's documents are read."""
    workspace = target.workspace
    if target.kind != "reference" or pulled_digest(target.text, workspace):
        return (known := target.known()), target.lock_of(known)
    if workspace.offline:
        raise BadInput(f"{target.text} has not been pulled.", "Leave --offline out.")
    reference = parse_reference(target.text)
    remote = find_image(Client(reference, request.plain_http), reference, workspace.store, platform)
    lock = image_lock(remote.digest, remote.labels.lock, workspace) or remote.lock()
    config = json.loads(
        integrity.read(workspace.store.blob(remote.config.digest), remote.config.digest)
    )
    return Runnable("docker", "", remote.digest, config["config"]["Labels"]), lock


def _image(
    target: Resolved, known: Runnable, repo: Reference | None, request: DeployRequest
) -> Image:
    note, architecture = target.workspace.progress.note, known.platform.architecture
    if target.kind == "sif" and not (repo and known.digest):
        raise BadInput(
            f"{target.text} is a file for Apptainer or Enroot, which {request.format} cannot run.",
            "Give the target's name or its reference.",
        )
    digest = known.digest
    docker = detect.status("docker") if request.format == "compose" else None
    cdi = bool(docker and docker.cdi)
    if target.kind == "reference":
        repo = repo or parse_reference(target.text)
    elif repo:
        note(f"note: this needs `vllm-images publish {target.text} {repo}` first.")
    elif docker:
        note(f"note: this needs `vllm-images load {target.text} --engine docker` first.")
    else:
        note("warning: with no --repo, the pod starts only on nodes that already hold the image.")
    if not digest:
        note(
            f"warning: {target.text} is not built, so the file names it by a tag, which can move. "
            f"To pin its digest, run `vllm-images build {target.text}` and then this again."
        )
        tag = known.label("target") or ""
        name = str(repo.at(tag)) if repo else f"{REPOSITORY}:{tag}"
    elif repo:
        name = str(repo.at(digest))
    elif docker:
        name = digest if docker.containerd else target.layout.config.digest
    else:
        name = f"{REPOSITORY}@{digest}"
    return Image(name, digest or None, architecture, bool(repo), cdi)
