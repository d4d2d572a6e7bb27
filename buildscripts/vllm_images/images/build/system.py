"""The Debian base, with what its package scripts would have made."""

import fnmatch
import re
import subprocess
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from vllm_images.core.formats import spans
from vllm_images.core.formats.alternatives import link_alternatives
from vllm_images.core.formats.deb import MERGED_USR, Package, Tree
from vllm_images.core.formats.tar import Entry, directory, symlink
from vllm_images.core.formats.wheel import VENV, bare_environment, launcher, site_packages
from vllm_images.errors import MachineLacks
from vllm_images.hardware.ldcache import loader_cache
from vllm_images.hardware.platforms import DEFAULT_PLATFORM, Platform
from vllm_images.images.toolchain import Toolchain
from vllm_images.stacks.lockfile import Lock

_COPIES = {
    "etc/group": "usr/share/base-passwd/group.master",
    "etc/nsswitch.conf": "usr/share/libc-bin/nsswitch.conf",
    "etc/passwd": "usr/share/base-passwd/passwd.master",
    "etc/profile": "usr/share/base-files/profile",
}
_FOLDERS = ("media", "mnt", "opt", "srv", "usr/local/bin", "usr/local/lib", "usr/local/sbin")
_PIP = f"{VENV}/debian-pip"
_CERTIFICATES = "usr/share/ca-certificates/"


def configure(
    tree: Tree, packages: Mapping[str, Package], tools: Toolchain, platform: Platform
) -> Iterator[Entry]:
    yield from map(directory, _FOLDERS)
    yield from (symlink("var/run", "/run"), symlink("var/lock", "/run/lock"))
    yield directory("run/lock", 0o1777)
    for name, folder in MERGED_USR.items():  # before Debian 13, no package holds these links
        if folder in tree.entries and name not in tree.entries:
            yield symlink(name, folder)
    yield from (tree.entries[path] for path in link_alternatives(tree, packages.values()))
    for path, template in _COPIES.items():
        yield replace(tree.entries[template], path=path)
    yield from _certificates(tree)
    yield from _dpkg_database(packages, platform.architecture)
    # Triton reads this cache to find libcuda, and the container toolkit adds the driver to it.
    if platform.architecture == DEFAULT_PLATFORM.architecture:
        yield _loader_cache(tree.root, tools)
    else:  # ldconfig knows its own processor only, and either kind of host may build this image
        yield Entry("etc/ld.so.cache", loader_cache(tree, platform))


def virtual_environment(tree: Tree, lock: Lock) -> Iterator[Entry]:
    yield from bare_environment(lock.python, lock.python_prefix)
    # Debian's pip has no metadata here, so the installed packages are exactly those of the lock.
    # It is unpacked, since forked processes would share one position in a zip file on sys.path.
    [wheel] = fnmatch.filter(tree.entries, "usr/share/python-wheels/pip-*.whl")
    for member, content in spans.zip_members(tree.root / wheel):
        if member.filename.startswith("pip/"):
            yield Entry(f"{_PIP}/{member.filename}", content)
    yield Entry(f"{site_packages(lock.python)}/debian-pip.pth", f"/{_PIP}\n".encode())
    for name in ("pip", "pip3"):
        yield launcher(name, "pip._internal.cli.main", "main")


def python_sources(entries: list[Entry], lock: Lock) -> list[Entry]:
    """Those of the image's Python. Debian's gets no bytecode where it is another version."""
    source = re.compile(rf"{lock.python_prefix}/lib/python3.*\.py")
    return [e for e in entries if e.kind == tarfile.REGTYPE and source.fullmatch(e.path)]


def _certificates(tree: Tree) -> Iterator[Entry]:
    paths = sorted(fnmatch.filter(tree.entries, f"{_CERTIFICATES}*.crt"))
    bundle = b"".join(spans.read(tree.entries[path]).rstrip(b"\n") + b"\n" for path in paths)
    names = "".join(path.removeprefix(_CERTIFICATES) + "\n" for path in paths)
    yield Entry("etc/ssl/certs/ca-certificates.crt", bundle)
    yield Entry("etc/ca-certificates.conf", names.encode())


def _dpkg_database(packages: Mapping[str, Package], architecture: str) -> Iterator[Entry]:
    status = []
    for name, package in sorted(packages.items()):
        first, _, rest = package.control.strip().partition(b"\n")
        status.append(first + b"\nStatus: install ok installed\n" + rest + b"\n\n")
        suffix = f":{architecture}" if b"\nMulti-Arch: same" in package.control else ""
        listing = "".join(f"/{path}\n" for path in (".", *package.paths))
        stem = f"var/lib/dpkg/info/{name}{suffix}"
        yield Entry(f"{stem}.list", listing.encode(errors="surrogateescape"))
        yield Entry(f"{stem}.md5sums", package.md5sums)
    yield Entry("var/lib/dpkg/info/format", b"1\n")
    yield Entry("var/lib/dpkg/status", b"".join(status))


def _loader_cache(root: Path, tools: Toolchain) -> Entry:
    cache = root / "etc/ld.so.cache"
    command = [f"{tools.root}/usr/sbin/ldconfig", "-X", "-i", "-r", str(root)]
    done = subprocess.run(command, env={"LC_ALL": "C"}, capture_output=True, process_group=0)
    if done.returncode:
        raise MachineLacks(
            f"The image's ldconfig failed: {done.stderr.decode(errors='replace').strip()}",
            "Check that the store's disk has free space and lets programs run.",
        )
    return Entry("etc/ld.so.cache", cache.read_bytes())
