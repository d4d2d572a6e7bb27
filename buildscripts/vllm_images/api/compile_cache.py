"""Start a model once to fill the compile cache, and pass that cache on."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_images.api.launches import AUTO
from vllm_images.api.servers import plan_here, prepared_server, watch_server
from vllm_images.api.target import Resolved, TargetLike, resolve
from vllm_images.core.progress import SILENT
from vllm_images.core.workspace import Workspace
from vllm_images.errors import BadInput, FaultFound
from vllm_images.images.build.recipe import recipe_for
from vllm_images.images.oci.layout import LABEL_PREFIX
from vllm_images.node.ask import ask
from vllm_images.serving import compile_cache
from vllm_images.serving.container import Bind, run_options
from vllm_images.serving.engines.detect import host_has_gpu
from vllm_images.serving.engines.ports import free_port
from vllm_images.serving.engines.server import Server
from vllm_images.serving.launch import LaunchRequest
from vllm_images.serving.models.purpose import warming_requests

_MOVE_THE_CACHE = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_AS_A_JOB = "On a cluster, `vllm-images job TARGET --mode warm --model M` does it on a GPU node."


@dataclass(frozen=True)
class Warmed:
    target: str
    caches: list[compile_cache.Kept]
    added: int
    """Bytes. A start that found all it needed adds next to none."""
    saved: Path | None
    loaded: Path | None
    """The store's copy."""


class _Answered(Exception):
    """Ends the server."""


def warm(
    target: TargetLike,
    workspace: Workspace | None = None,
    model: str | None = None,
    save: Path | None = None,
    load: Path | None = None,
    *,
    flags: Sequence[str] = (),
    gpus: int | None = None,
    engine: str | None = None,
    parsers: bool = True,
    quick: bool = False,
    binds: Sequence[str | Bind] = (),
    env: Mapping[str, str | None] | None = None,
    check: bool = True,
    driver: str | None = None,
    gpu: str | None = None,
) -> Warmed:
    """Take in `load`, start `model` once as `serve` would, and write `save`: each if given."""
    target = resolve(target, workspace)
    store, secrets = target.workspace.store, []
    if save:
        compile_cache.require_output(save)
    request = LaunchRequest(
        model=model,
        words=flags,
        port=free_port(),
        gpus=gpus,
        parsers=parsers,
        quick=quick,
        options=run_options(binds, env),
        check=check,
        driver=driver,
        gpu=gpu,
    )
    if model is not None:
        target = _chosen(target, request)
    stack = _stack_of(target)
    loaded = compile_cache.load(store, stack, load) if load else None
    before = caches = compile_cache.kept(store, stack)
    if model is not None:
        with prepared_server(target, request, engine) as server:
            secrets = server.invocation.secrets()
            _start_once(server, target.workspace)
        caches = compile_cache.kept(store, stack)
    if save and not caches:
        raise BadInput(f"Nothing has been compiled for {target.text}.", f"Add --model. {_AS_A_JOB}")
    if save:
        compile_cache.save(caches, save, secrets)
    return Warmed(target.text, caches, _size(caches) - _size(before), save, loaded)


def _stack_of(target: Resolved) -> str:
    labels = recipe_for(target.lock).labels() if target.kind == "spec" else target.known().labels
    if stack := labels.get(f"{LABEL_PREFIX}stack"):
        return stack
    raise BadInput(
        f"{target.text} is from an earlier release, whose compile cache cannot be passed on.",
        "Build it again. `serve` keeps its cache for you as it is.",
    )


def _chosen(target: Resolved, request: LaunchRequest) -> Resolved:
    """The cache is looked at before the start, so `auto` must be settled by then."""
    if target.text != AUTO:
        return target
    quiet = replace(target.workspace, progress=SILENT)
    return resolve(plan_here(resolve(AUTO, quiet), request)[0].text, target.workspace)


def _start_once(server: Server, workspace: Workspace) -> None:
    for name in filter({**os.environ, **server.launch.options.env}.get, _MOVE_THE_CACHE):
        workspace.progress.note(f"warning: what goes to your {name} cannot be saved or seeded.")

    def send() -> None:
        requests = warming_requests(server.model, server.launch.purpose)
        if failure := ask(server.url, requests, server.key):
            raise FaultFound(f"vLLM started, but {failure}", "Read its log, above.")
        raise _Answered

    with suppress(_Answered):
        code, findings = watch_server(server, workspace, send)
        cause = f" {findings[0].cause}: {findings[0].evidence}" if findings else ""
        fix = findings[0].fix if findings else "Read its log, above."
        raise FaultFound(
            f"vLLM ended with exit code {code} before it was ready.{cause}",
            fix if host_has_gpu() else f"{fix} {_AS_A_JOB}",
        )


def _size(caches: list[compile_cache.Kept]) -> int:
    return sum(sum(cache.sizes.values()) for cache in caches)
