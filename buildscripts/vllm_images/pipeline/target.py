"""What a TARGET is. It is decided here, once for a command, and the stages take the answer."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from vllm_images.engines.image import from_file, is_image_file, labels_of
from vllm_images.engines.options import Runnable
from vllm_images.errors import BadInput
from vllm_images.lock.current import current_lock
from vllm_images.lock.target import Target, find_target
from vllm_images.lockfile import Lock
from vllm_images.oci.layout import Layout, read_layout
from vllm_images.registry import pulled
from vllm_images.shipped import target_names
from vllm_images.workspace import Workspace


@dataclass(frozen=True)
class Resolved:
    """Its files are read or made when a stage first asks for them, and then kept."""

    text: str
    kind: Literal["spec", "sif", "layout", "reference"]
    """A name is a shipped spec, and a squashfs file or a SIF's unpacked folder is a SIF."""
    workspace: Workspace

    @cached_property
    def spec(self) -> Target:
        return find_target(self.text)

    @cached_property
    def lock(self) -> Lock:
        """The spec's, made first if there is none."""
        return current_lock(self.spec, self.workspace, self.workspace.progress.note)

    @cached_property
    def sif(self) -> Path | None:
        if self.kind == "reference":
            return pulled.pulled_sif(self.text, self.workspace)
        return Path(self.text).absolute() if self.kind == "sif" else None

    @cached_property
    def layout(self) -> Layout:
        """Built first if need be."""
        from vllm_images.pipeline.images import build  # slow to import, and a lock can do without

        return self._given() or build(self)

    def built(self) -> Layout | None:
        """As `layout`, but None where that would have to write a layer."""
        from vllm_images.build.making import built

        layout = vars(self).get("layout") or self._given() or built(self.lock, self.workspace)
        if layout:
            self.keep(layout)
        return layout

    def known(self) -> Runnable:
        """What is known of the image with nothing built. Only a SIF has `image`."""
        if self.sif:
            return from_file(self.sif)
        if layout := self.built():
            return Runnable("apptainer", "", layout.digest, layout.labels())
        return Runnable("apptainer", "", "", labels_of(self.lock))

    def lock_of(self, image: Runnable) -> Lock | None:
        """The lock that its image was built from, if this machine has it."""
        if self.kind == "spec":
            return self.lock
        return pulled.image_lock(image.digest, image.label("lock"), self.workspace)

    def keep(self, layout: Layout) -> None:
        """One that a stage has built in its own way."""
        vars(self)["layout"] = layout

    def forget(self) -> None:
        for part in ("spec", "lock", "layout"):
            vars(self).pop(part, None)

    def _given(self) -> Layout | None:
        if self.kind != "reference":
            return read_layout(Path(self.text).absolute()) if self.kind == "layout" else None
        if layout := pulled.pulled(self.text, self.workspace):
            return layout
        raise BadInput(f"{self.text} has not been pulled.", f"Run `vllm-images pull {self.text}`.")


def resolve(target: str | Path | Resolved, workspace: Workspace | None = None) -> Resolved:
    """Tell what a TARGET is. Every verb takes the answer in its place, with its workspace."""
    if isinstance(target, Resolved):
        return target
    text, path, workspace = str(target), Path(target), workspace or Workspace()
    is_named_so = path.suffix.lower() in (".sif", ".sqsh")
    if (path.suffix != ".toml" and is_image_file(path)) or (path / ".singularity.d").is_dir():
        return Resolved(text, "sif", workspace)
    if text in target_names() or (path.is_file() and not is_named_so):
        return Resolved(text, "spec", workspace)
    if (path / "oci-layout").is_file():
        return Resolved(text, "layout", workspace)
    if pulled.looks_like_reference(text) or pulled.pulled_digest(text, workspace):
        return Resolved(text, "reference", workspace)
    return Resolved(text, "sif" if is_named_so else "spec", workspace)
