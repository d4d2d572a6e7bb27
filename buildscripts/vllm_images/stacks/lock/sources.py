"""Locking a package that has to be built: its source, its build requirements and its wheel."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from vllm_images.core.download import local_path
from vllm_images.core.secrets import redact
from vllm_images.core.workspace import Workspace
from vllm_images.errors import BadInput, FaultFound
from vllm_images.stacks.audit.toolkit import COMPILER, COMPILER_PARTS, RUNTIME
from vllm_images.stacks.direct import Direct
from vllm_images.stacks.fetch.git import check_out, described
from vllm_images.stacks.fetch.index import DEFAULT, Index, Listed
from vllm_images.stacks.fetch.local import content_hash, file_hash, source_listing
from vllm_images.stacks.fetch.sources import as_address
from vllm_images.stacks.lock.local import has_changed
from vllm_images.stacks.lock.question import Question
from vllm_images.stacks.lock.resolver import resolve
from vllm_images.stacks.lock.wheels import choose_wheels, fits
from vllm_images.stacks.lockfile import Lock, Source, Wheel
from vllm_images.stacks.source import trees
from vllm_images.stacks.source.backend import NEEDS_TOOLKIT, Package
from vllm_images.stacks.source.cuda import needs_cuda_compiler
from vllm_images.stacks.source.rebuild import RUNS_ITS_CODE, require_network
from vllm_images.stacks.source.sandbox import Failed, Sandbox

# An extension must be compiled against the very versions that it will run with.
_AS_IN_THE_IMAGE = re.compile(r"torch|vllm|triton|nvidia-.*")
# What a setup.py may import without naming it, besides the image's packages.
_PROVIDES = {"pkg-resources": "setuptools<81", "wheel": "wheel"}


@dataclass(frozen=True)
class SourceBuilder:
    lock: Lock
    """The new one, as yet without wheels."""
    previous: Lock | None
    """None on an upgrade."""
    question: Question
    stack: Callable[[], Mapping[str, str]]
    """The versions that the package will be installed beside."""
    workspace: Workspace

    def from_index(self, name: str, version: str, file: Listed, index: Index) -> Wheel:
        before = self._before(lambda wheel, source: source.filename == file.filename)
        was = before and before.source
        # A folder states no hashes, and its archives may be replaced under the same name.
        sha256 = file_hash(local_path(index.address(file)), None) if index.folder else None
        sha256 = file.sha256 or sha256
        if before and was and sha256 in (None, was.sha256) and self._still_serves(before):
            return before
        with self.workspace.store.scratch() as scratch:
            archive = trees.download_apart(index.address(file), sha256, scratch)
            source = Source(kind="index", filename=file.filename, sha256=archive.name)
            tree = trees.unpack(archive, file.filename, scratch)
            before = before or self._before(lambda wheel, source: wheel.name == name)
            wheel = self._build(Package(f"{name} {version}", tree, source), before, scratch, name)
        return wheel.model_copy(update={"index": None if index.name == DEFAULT else index.name})

    def from_place(self, key: str, direct: Direct) -> Wheel:
        place, title = self.lock.place(key, ""), direct.name or redact(direct.place)
        before = self._before(lambda wheel, source: source.asked == key)
        was = before and before.source
        if before and was and self._still_serves(before) and not has_changed(was, place):
            return before
        require_network(place, self.workspace)
        with self.workspace.store.scratch() as scratch:
            found: dict[str, Any]
            if direct.kind == "git":
                tree = scratch / "clone"
                commit, version = check_out(place, was.commit if was else direct.ref, tree)
                found = {"commit": commit, "described": was.described if was else version}
                trees.normalized(tree)
            elif direct.kind == "folder":
                files = source_listing(Path(place))
                found = {"sha256": content_hash(files), "described": described(Path(place))}
                tree = trees.copy(Path(place), files, scratch)
            else:
                address = as_address(place)
                filename = unquote(posixpath.basename(urlsplit(address).path))
                pinned = was.sha256 if was and not direct.is_local else None
                file = trees.download_apart(address, direct.sha256 or pinned, scratch)
                found = {"filename": re.sub(r"^\W|[^\w.+!-]", "0", filename), "sha256": file.name}
                if filename.lower().endswith(".whl"):
                    source = Source(kind="file", asked=key, **found)
                    return self._store(file, filename, source, direct.name)
                tree = trees.unpack(file, filename, scratch)
            source = Source(kind=direct.kind, asked=key, subdirectory=direct.subdirectory, **found)
            return self._build(Package(title, tree, source), before, scratch, direct.name)

    def _before(self, matches: Callable[[Wheel, Source], bool]) -> Wheel | None:
        wheels = self.previous.wheels if self.previous else ()
        return next((w for w in wheels if w.source and matches(w, w.source)), None)

    def _still_serves(self, wheel: Wheel) -> bool:
        assert self.previous and wheel.source
        then, now = ((lock.base, lock.env) for lock in (self.previous, self.lock))
        requires = wheel.source.requires
        return (
            then == now
            and self._match_stack(requires)
            and self.workspace.store.verify(wheel.sha256)
        )

    def _match_stack(self, requires: Iterable[Wheel]) -> bool:
        pinned = [wheel for wheel in requires if _AS_IN_THE_IMAGE.fullmatch(wheel.name)]
        return all(self.stack().get(wheel.name, wheel.version) == wheel.version for wheel in pinned)

    def _build(
        self, package: Package, before: Wheel | None, scratch: Path, name: str | None
    ) -> Wheel:
        self._require_compiler(package)
        same_python = self.previous and self.previous.platform == self.lock.platform
        had = before.source.requires if before and before.source and same_python else ()
        made, requires = self._run(package, Package.build, had, scratch)
        source = package.source.model_copy(update={"requires": requires})
        wheel = self._store(made, made.name, source, name)
        same = before and self.previous and self.previous.base == self.lock.base
        if before and same and before.source == source and before.sha256 != wheel.sha256:
            self.workspace.progress.note(
                f"note: {wheel.name} gave other bytes than before, from the same source."
            )
        return wheel

    def _require_compiler(self, package: Package) -> None:
        """Before torch is downloaded and unpacked for a build that cannot work."""
        system = package.system
        if (
            needs_cuda_compiler(package.folder, system["backend"][0], self.lock.env)
            and not any(COMPILER in text for text in system["requires"])
            and COMPILER not in self.stack()
        ):
            message = f"{package.title} has CUDA code to compile, and this image has no nvcc."
            raise FaultFound(message, NEEDS_TOOLKIT)

    def _run(
        self,
        package: Package,
        job: Callable[[Package, Sandbox], Path],
        requires: tuple[Wheel, ...],
        scratch: Path,
    ) -> tuple[Path, tuple[Wheel, ...]]:
        """What the job made, and the wheels that it ran with. `requires` are kept if they do."""
        wanted = list(package.system["requires"])
        self.workspace.progress.note(RUNS_ITS_CODE.format(package.title))
        if next(package.tree.rglob("*.cu"), None) and COMPILER in self.stack():
            wanted += [name for name in self.stack() if name in (*COMPILER_PARTS, RUNTIME)]
        sandbox = Sandbox(self.lock, self.workspace, scratch, package.title)
        while True:
            try:
                sandbox.install(requires := self._pin(wanted, requires, package))
                wanted += package.further_requirements(sandbox)
                sandbox.install(requires := self._pin(wanted, requires, package))
                return job(package, sandbox), requires
            except Failed as failed:
                if (more := self._unstated(str(failed))) in (None, *wanted):
                    raise package.failure(failed) from None
                wanted.append(str(more))

    def _unstated(self, log: str) -> str | None:
        """Many a setup.py imports torch, and expects pip's --no-build-isolation."""
        for module in reversed(re.findall(r"No module named '(\w+)", log)):
            name = canonicalize_name(module)
            if name in _PROVIDES or name in self.stack():
                return _PROVIDES.get(name, name)
        return None

    def _pin(self, wanted: list[str], had: Sequence[Wheel], package: Package) -> tuple[Wheel, ...]:
        versions = {wheel.name: wheel.version for wheel in had}
        try:
            asked = [r for r in map(Requirement, wanted) if self.lock.platform.meets(r.marker)]
        except (InvalidRequirement, TypeError) as error:
            message = f"{package.title} has a build requirement that is not valid: {error}"
            raise FaultFound(message, "Correct `requires` in its pyproject.toml.") from None
        if placed := [requirement.name for requirement in asked if requirement.url]:
            message = f"{package.title} asks for {placed[0]} by its address, to be built with."
            raise FaultFound(message, "Give the address of a built wheel in `packages`.")
        if self._match_stack(had) and all(_met(requirement, versions) for requirement in asked):
            return tuple(had)
        stack = self.stack()
        parent = self.question.parent
        question = replace(
            self.question,
            requirements=wanted,
            overrides=[f"{n}=={v}" for n, v in stack.items() if _AS_IN_THE_IMAGE.fullmatch(n)],
            preferred={**stack, **versions},
            constraints=(),
            parent=None,
            at_hand=parent.wheels if parent else (),
        )
        try:
            pins = resolve(question, self.workspace.store)
        except FaultFound as error:
            error.message = f"{package.title} cannot get its build requirements. {error.message}"
            raise
        known = [w for w in (*had, *question.at_hand) if pins.get(w.name) == w.version]
        chosen = {wheel.name: wheel for wheel in known if not wheel.source}
        rest = {name: version for name, version in pins.items() if name not in chosen}
        for one in choose_wheels(rest, question, (), self.workspace.store):
            chosen[one.wheel.name] = one.wheel
        return tuple(chosen[name] for name in sorted(chosen))

    def _store(self, file: Path, filename: str, source: Source, expected: str | None) -> Wheel:
        try:
            name, version, _, tags = parse_wheel_filename(filename)
        except InvalidWheelFilename as error:
            raise BadInput(f"{error}.", "Give the wheel the name that it was built with.") from None
        if expected not in (None, name):
            raise BadInput(f"What the spec calls {expected} is {name}.", "Correct the name.")
        if not fits(tags, self.lock.platform):
            message = f"{filename} is not a wheel for {self.lock.platform}."
            raise FaultFound(message, "Give one that is, or the package's source.")
        sha256, size = file_hash(file, None), file.stat().st_size
        self.workspace.store.adopt(file, sha256)
        return Wheel(
            name=name,
            version=str(version),
            filename=filename,
            size=size,
            sha256=sha256,
            source=source,
        )


def _met(requirement: Requirement, versions: Mapping[str, str]) -> bool:
    version = versions.get(canonicalize_name(requirement.name))
    return version is not None and requirement.specifier.contains(version, prereleases=True)
