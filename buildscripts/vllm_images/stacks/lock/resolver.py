"""uv as a resolver: which version of each package, for the image's Python and not for ours."""

import errno
import os
import re
import subprocess
import sys
import venv
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from vllm_images.core.http import timeout
from vllm_images.core.pip_settings import pip_setting
from vllm_images.core.secrets import redact
from vllm_images.core.store import Store
from vllm_images.errors import BadInput, MachineLacks
from vllm_images.stacks.audit.toolkit import matching_compiler
from vllm_images.stacks.fetch.index import DEFAULT, Index, login_prefix
from vllm_images.stacks.interpreter import platforms_like
from vllm_images.stacks.lock.clashes import NoSolution, no_solution
from vllm_images.stacks.lock.question import PROJECT, Question
from vllm_images.stacks.lockfile import Wheel

_PLACED = "given-by-place"
# uv asks an interpreter about itself in isolated mode, and runs a package's build without it.
_NO_BUILDS = "import os, sys; sys.flags.isolated or os._exit(1)\n"


class NeedsBuild(Exception):
    """Only a build can tell what this release depends on."""

    def __init__(self, name: str, version: str) -> None:
        self.name, self.version = canonicalize_name(name), version


def resolve(question: Question, store: Store) -> dict[str, str]:
    versions = _resolve_with_sound_store(question, store)
    if more := matching_compiler(versions):
        with suppress(NoSolution):  # the spec or its parent pins that compiler
            return _resolve(replace(question, constraints=[*question.constraints, *more]), store)
    return versions


def _resolve_with_sound_store(question: Question, store: Store) -> dict[str, str]:
    try:
        return _resolve(question, store)
    except (NoSolution, MachineLacks) as error:
        # uv checks the little that it reads of a stored wheel, and hashing all would take seconds.
        text = error.details if isinstance(error, NoSolution) else error.message
        words = set(re.findall(r"[\w.+!-]*\w", text))
        named = (wheel for wheel in _stored(question) if {wheel.name, wheel.filename} & words)
        stored = (wheel for wheel in named if store.has(wheel.sha256, wheel.size))
        is_clash = isinstance(error, NoSolution) and error.clash
        if not is_clash and [wheel for wheel in stored if not store.verify(wheel.sha256)]:
            return _resolve_with_sound_store(question, store)
        raise


def other_python(question: Question, store: Store) -> str | None:
    """One with which the question has an answer."""
    for platform in platforms_like(question.platform):
        if platform != question.platform:
            with suppress(NoSolution, NeedsBuild):
                _resolve(replace(question, python=platform.python, platform=platform), store)
                return platform.python
    return None


def _resolve(question: Question, store: Store) -> dict[str, str]:
    with store.scratch() as scratch:
        if question.placed:
            index = Index(_PLACED, _linked(question.placed, store, scratch / "placed").as_uri())
            index_of = {**question.index_of, **{wheel.name: index for wheel in question.placed}}
            question = replace(question, index_of=index_of)
        project = _project(question)
        (scratch / "pyproject.toml").write_text(tomli_w.dumps(project), "utf-8")
        # Naming a settings file keeps the user's out, but also the project's default index.
        settings = {"index": project["tool"]["uv"]["index"], "dependency-metadata": question.known}
        (scratch / "settings.toml").write_text(tomli_w.dumps(settings), "utf-8")
        # uv reads its output file first, and keeps the versions in it.
        pins = scratch / "pins.txt"
        pins.write_text(_lines(question.preferred))
        options = [
            *_options(question),
            *_builds(question, scratch),
            *_pin_parent(question, store, scratch),
        ]
        done = subprocess.run(
            [find_uv_bin(), "pip", "compile", "pyproject.toml", "-o", pins.name, *options],
            cwd=scratch,
            env=_environment(question, store),
            capture_output=True,
            encoding="utf-8",
        )
        unbuilt = re.search(r"Failed to (?:download and )?build\s+`(\S+)==(\S+)`", done.stderr)
        if unbuilt:
            raise NeedsBuild(*unbuilt.groups())
        if done.returncode:
            raise _explain(redact(done.stderr).strip(), question)
        return dict(re.findall(r"^(\S+)==(\S+)", pins.read_text(), re.MULTILINE))


def _indexes(question: Question) -> list[Index]:
    return list(dict.fromkeys((*question.index_of.values(), question.default_index)))


def _project(question: Question) -> dict[str, Any]:
    indexes = [
        {
            "name": index.name,
            "url": index.url,
            "format": "flat" if index.flat else "simple",
            "default" if index.name == DEFAULT else "explicit": True,
        }
        for index in _indexes(question)
    ]
    sources = {package: {"index": index.name} for package, index in question.index_of.items()}
    project = {"name": PROJECT, "version": "0", "dependencies": list(question.requirements)}
    return {"project": project, "tool": {"uv": {"index": indexes, "sources": sources}}}


def _options(question: Question) -> list[str]:
    options = [
        f"--python-version={question.python}",
        f"--python-platform={question.platform.uv}",
        "--config-file=settings.toml",
        "--no-annotate",
        "--no-header",
        "--no-progress",
        "--no-python-downloads",
        "--system-certs",
        "--color=never",
    ]
    if question.cutoff:
        options.append(f"--exclude-newer={question.cutoff}T23:59:59.999Z")
        # vLLM's and PyTorch's own indexes give no dates, and uv would leave out all their files.
        exempt = dict.fromkeys((*question.index_of, *question.past_cutoff))
        options += [f"--exclude-newer-package={package}=false" for package in exempt]
    return options


def _builds(question: Question, scratch: Path) -> list[str]:
    """uv may consider source archives, but must not run their code, which it would do here."""
    if question.wheels_only is None:
        return [f"--python={sys.executable}", "--only-binary=:all:"]
    venv.create(scratch / "venv", symlinks=os.name == "posix")
    next(scratch.glob("venv/**/site-packages")).joinpath("no-builds.pth").write_text(_NO_BUILDS)
    wheels_only = (f"--only-binary={name}" for name in sorted(question.wheels_only))
    return ["--python=./venv", "--no-build-isolation", *wheels_only]


def _pin_parent(question: Question, store: Store, scratch: Path) -> list[str]:
    """Pin the parent's versions, and let uv read from the store what they depend on."""
    constraints = _lines(question.pins) + "\n".join(question.constraints)
    (scratch / "constraints.txt").write_text(constraints, "utf-8")
    (scratch / "overrides.txt").write_text("\n".join(question.overrides), "utf-8")
    _linked(_stored(question), store, scratch / "stored")
    return ["--constraints=constraints.txt", "--overrides=overrides.txt", "--find-links=stored"]


def _stored(question: Question) -> tuple[Wheel, ...]:
    # With `placed`, as uv looks for an overridden package on the default index whatever its source.
    below = question.parent.wheels if question.parent else ()
    return (*question.placed, *below, *question.at_hand)


def _linked(wheels: Iterable[Wheel], store: Store, folder: Path) -> Path:
    folder.mkdir()
    for wheel in wheels:
        if store.has(wheel.sha256, wheel.size) and not (folder / wheel.filename).exists():
            (folder / wheel.filename).symlink_to(store.blob(wheel.sha256))
    return folder


def _lines(versions: Mapping[str, str]) -> str:
    return "".join(f"{name}=={version}\n" for name, version in versions.items())


def _environment(question: Question, store: Store) -> dict[str, str]:
    """None of the user's uv settings, which would change the answer; logins go in here alone."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env["UV_CACHE_DIR"] = str(store.folder("resolver"))
    env["UV_HTTP_TIMEOUT"] = str(max(round(timeout()), 1))
    if authority := pip_setting("cert") or os.environ.get("REQUESTS_CA_BUNDLE"):
        env.setdefault("SSL_CERT_FILE", authority)
    for index in _indexes(question):
        if index.login:
            prefix = login_prefix(index.name)
            env[f"{prefix}_USERNAME"], env[f"{prefix}_PASSWORD"] = index.login
    return env


def _explain(output: str, question: Question) -> Exception:
    report = re.sub(r"(?m)^(warning: .*\n|error: )", "", output)
    words = " ".join(report.split())
    if re.search(r"\b(401 Unauthorized|403 Forbidden)", words):
        return BadInput(
            f"An index refused the login.\n{report}",
            "Put its user name and password in ~/.netrc, or in UV_INDEX_<NAME>_USERNAME and "
            "UV_INDEX_<NAME>_PASSWORD, where NAME is the index's name in the spec or DEFAULT.",
        )
    if full := re.search(rf"os error ({errno.ENOSPC}|{errno.EDQUOT})\)", words):
        return OSError(int(full[1]), os.strerror(int(full[1])))
    if "No solution found" not in words:
        return MachineLacks(
            f"uv could not read the index.\n{report}",
            "Check the network, proxy (https_proxy) and certificates (SSL_CERT_FILE), or name "
            "another index with --index-url.",
        )
    # A warning may be the cause, but the derivation starts at the error.
    warnings = "".join(f"\nhint: {line}" for line in re.findall(r"(?m)^warning: (.*)", output)[:3])
    return no_solution(report + warnings, question)
