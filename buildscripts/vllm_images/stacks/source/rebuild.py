"""A locked wheel that no index lists, made again for a store that lacks it."""

from pathlib import Path

from vllm_images.core.download import local_path
from vllm_images.core.secrets import redact
from vllm_images.core.workspace import Workspace
from vllm_images.errors import FaultFound, MachineLacks
from vllm_images.stacks.fetch.git import check_out
from vllm_images.stacks.fetch.local import content_hash, file_hash, source_listing
from vllm_images.stacks.fetch.sources import Sources, as_address
from vllm_images.stacks.lockfile import Lock, Source, Wheel
from vllm_images.stacks.source import trees
from vllm_images.stacks.source.backend import Package
from vllm_images.stacks.source.sandbox import Failed, Sandbox

RUNS_ITS_CODE = (
    "Building {} from source. This runs its code, apart from your files and the network."
)


def rebuild(lock: Lock, workspace: Workspace, wheel: Wheel) -> Path:
    source, title = wheel.source, f"{wheel.name} {wheel.version}"
    assert source
    with workspace.store.scratch() as scratch:
        place = Sources(lock, workspace).address(wheel)
        require_network(place, workspace)
        if source.sha256 == wheel.sha256:
            made = trees.download_apart(place, wheel.sha256, scratch)
            return workspace.store.adopt(made, wheel.sha256)
        package = Package(title, _tree(source, place, scratch), source)
        workspace.progress.note(RUNS_ITS_CODE.format(title))
        sandbox = Sandbox(_builder(wheel, lock).with_sources_of(lock), workspace, scratch, title)
        sandbox.install(source.requires)
        try:
            made = package.build(sandbox)
        except Failed as failed:
            raise package.failure(failed) from None
        if (found := file_hash(made, None)) != wheel.sha256:
            raise FaultFound(
                f"{title} does not build reproducibly: its source gave sha256 {found} here, and "
                f"the lock has {wheel.sha256}.",
                "Run `vllm-images lock` on the spec to take what this machine builds, which "
                "changes the image's digest. Or bring the first image with `publish` or `sif`.",
            )
        return workspace.store.adopt(made, found)


def require_network(place: str, workspace: Workspace) -> None:
    if workspace.offline and not as_address(place).startswith("file:"):
        raise MachineLacks(
            f"{redact(place)} is needed, and --offline forbids fetching it.",
            "Run the command once without --offline.",
        )


def _tree(source: Source, place: str, scratch: Path) -> Path:
    if source.kind == "folder":
        files = source_listing(folder := local_path(place))
        if content_hash(files) != source.sha256:
            raise FaultFound(f"{folder} has changed since it was locked.", "Lock the spec again.")
        return trees.copy(folder, files, scratch)
    if source.kind == "git":
        check_out(place, source.commit, scratch / "clone")
        return trees.normalized(scratch / "clone")
    archive = trees.download_apart(place, source.sha256, scratch)
    return trees.unpack(archive, source.filename or "", scratch)


def _builder(wheel: Wheel, lock: Lock) -> Lock:
    """The lock that built it first, whose debs and env may differ from a child's."""
    return _builder(wheel, lock.parent) if lock.parent and wheel in lock.parent.wheels else lock
