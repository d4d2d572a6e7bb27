"""One package's build, and what its failure means."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from vllm_images.core.secrets import hide_secrets
from vllm_images.core.toml_files import parse_toml
from vllm_images.errors import BadInput, FaultFound
from vllm_images.stacks.lockfile import Source
from vllm_images.stacks.source.sandbox import Failed, Sandbox
from vllm_images.stacks.spec import read_text

_LINES_SHOWN = 25
# They fill the end of a log, and push out the compiler's own words.
_BACKENDS_FRAMES = re.compile(r'^  File "(?!/build/source|<string>).*\n(    .*\n)*', re.MULTILINE)
# What PEP 517 leaves to a package that names no backend.
_SETUPTOOLS, _LEGACY = "setuptools>=40.8.0", "setuptools.build_meta:__legacy__"

NEEDS_TOOLKIT = (
    "It needs a CUDA toolkit. Extend a target that has one, such as cu130; or give, in `packages`, "
    "the address of a wheel that was built for the image's Python, torch and CUDA; or, if the "
    "package has a variable that leaves its kernels out, set it under [env]."
)
_FIXES = {
    # torch says "using CUDA_HOME" in every build that has a toolkit and no GPU.
    r"(?<!using )CUDA_?(HOME|TOOLKIT)|nvcc'?(: not found|\b.*No such file)|No such file.*nvcc": (
        NEEDS_TOOLKIT
    ),
    r"fatal error: (\S+): No such file|cannot find (-l\S+)": (
        "Add the Debian package that has {} to the spec's `debian`; its name ends in -dev."
    ),
    r"(?:No such file or directory: '|: )([\w+-]+)(?:'$|: (?:command )?not found)": (
        "Add the Debian package that has the program {} to the spec's `debian`."
    ),
    r"name resolution|Network is unreachable|Could not resolve host|NewConnectionError": (
        "It tried to download something, and a build has no network. Give the address of a built "
        "wheel in `packages`, or set what makes it build offline under [env]."
    ),
    r"No module named '(\w+)": "Add {} to `requires` under [build-system] in its pyproject.toml.",
    r"It was killed": 'If memory ran out, set MAX_JOBS = "1" under [env] in the spec.',
}
_OTHERWISE = "Correct the package, or ask for a version that builds or has a wheel."


@dataclass(frozen=True)
class Package:
    title: str
    tree: Path
    source: Source

    @property
    def folder(self) -> Path:
        return self.tree / (self.source.subdirectory or "")

    @cached_property
    def system(self) -> dict[str, list[str]]:
        """Its [build-system] table, with the defaults. The backend is a list of one."""
        path = self.folder / "pyproject.toml"
        if not (path.is_file() or (self.folder / "setup.py").is_file()):
            raise BadInput(
                f"{self.title} has neither a pyproject.toml nor a setup.py.",
                "Name the package's own folder; in a repository, with #subdirectory=PATH.",
            )
        text = read_text(path) if path.is_file() else ""
        table = parse_toml(text, f"The pyproject.toml of {self.title}").get("build-system", {})
        backend = table.get("build-backend")
        return {
            "requires": [*table.get("requires", ()), *([] if backend else [_SETUPTOOLS])],
            "backend": [backend or _LEGACY, *table.get("backend-path", ())],
        }

    def further_requirements(self, sandbox: Sandbox) -> list[str]:
        found: list[str] = json.loads(
            (self._run(sandbox, "requires") / "requires.json").read_text()
        )
        return found

    def build(self, sandbox: Sandbox) -> Path:
        return next(self._run(sandbox, "wheel").glob("*.whl"))

    def metadata(self, sandbox: Sandbox) -> Path:
        """Its .dist-info folder, or its wheel if the backend cannot make that alone."""
        out = self._run(sandbox, "metadata")
        return next(chain(out.glob("*.dist-info"), out.glob("*.whl")))

    def failure(self, failed: Failed) -> FaultFound:
        lines = _BACKENDS_FRAMES.sub("", str(failed)).strip().splitlines()[-_LINES_SHOWN:]
        unseen = [error for error in failed.compiler_errors if error not in map(str.strip, lines)]
        said = f"The compiler said:\n{_indented(unseen)}\n" if unseen else ""
        message = f"{self.title} could not be built. {said}Its log ends:\n{_indented(lines)}"
        # A build that got as far as the compiler has survived the errors before it.
        evidence = "\n".join(failed.compiler_errors) or str(failed)
        fixes = (
            fix.format(*filter(None, found.groups()))
            for pattern, fix in _FIXES.items()
            if (found := re.search(pattern, evidence, re.MULTILINE))
        )
        return FaultFound(hide_secrets(message), next(fixes, _OTHERWISE))

    def _run(self, sandbox: Sandbox, job: str) -> Path:
        version = self.source.described
        env = {"SETUPTOOLS_SCM_PRETEND_VERSION": version} if version else {}
        words = [job, *self.system["backend"]]
        return sandbox.run(self.tree, self.source.subdirectory or "", words, env)


def _indented(lines: list[str]) -> str:
    return "\n".join(f"  {line[:300]}" for line in lines)
