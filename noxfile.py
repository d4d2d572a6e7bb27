"""Sessions per target (lock-, build-, sif-, smoke-, publish-), and those that `nox -l` adds.

Arguments after `--` go to the command of the session's name:
`nox -s smoke-cu128 -- --require-gpu`. nox itself needs none of the tool's dependencies.
"""

import json
import os
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "virtualenv"

TARGETS = sorted(path.stem for path in Path(__file__).parent.glob("images/cu*.toml"))
WORKERS = ["-n", "auto", "--maxprocesses=4", "--dist=loadgroup", "--no-loadscope-reorder"]
STAGES = {
    "lock": ("Resolve {} and write its lock; `-- --security` takes fixes.", []),
    "build": ("Build {}, load it where an engine is present, and smoke-test it.", ["--smoke"]),
    "sif": ("Write {}.sif for Apptainer.", []),
    "smoke": ("Test the {} image.", []),
    "publish": ("Push {} to a registry: `-- REPO`.", []),
}


def add_session(command: str, target: str) -> None:
    purpose, flags = STAGES[command]

    def run(session: nox.Session) -> None:
        session.install("-q", "-e", ".")
        session.run("vllm-images", command, target, *flags, *session.posargs)

    run.__doc__ = purpose.format(target)
    nox.session(name=f"{command}-{target}")(run)


for target in TARGETS:
    for command in STAGES:
        add_session(command, target)


def prepare_tests(session: nox.Session) -> None:
    session.install("-q", "-e", ".[test]")
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # the tests start the tool hundreds of times


@nox.session
def tests(session: nox.Session) -> None:
    """Run the test suite. A test whose program is missing is skipped, with the reason."""
    prepare_tests(session)
    session.run("pytest", *WORKERS, "-m", "not (slow or engine or gpu)", *session.posargs)


@nox.session(name="tests-slow")
def tests_slow(session: nox.Session) -> None:
    """Run the rest: Podman, other platforms, and tests that make whole images of their own."""
    prepare_tests(session)
    session.run("pytest", *WORKERS, "-m", "slow and not engine", *session.posargs)


def add_example_session(spec: Path) -> None:
    def run(session: nox.Session) -> None:
        prepare_tests(session)
        session.run("vllm-images", "lock", spec)
        with tempfile.TemporaryDirectory(prefix="vllm-images-", dir="/var/tmp") as scratch:
            os.chmod(scratch, 0o755)
            env = {"VLLM_IMAGES_TEST_SANDBOX": str(unpack(session, spec, Path(scratch)))}
            env["VLLM_IMAGES_TEST_EXAMPLE"] = spec.stem
            session.run("pytest", "tests/engine/test_examples.py", *session.posargs, env=env)

    run.__doc__ = f"Lock and build examples/{spec.name}, and try it with the real vLLM on the CPU."
    nox.session(name=f"example-{spec.stem}")(run)


for example in sorted(Path(__file__).parent.glob("examples/*.toml")):
    add_example_session(example)


@nox.session(name="real-environments")
def real_environments(session: nox.Session) -> None:
    """Install the x86-64 targets (30 GB), and run the real tests that need an interpreter."""
    prepare_tests(session)
    native = [target for target in TARGETS if not target.endswith("-arm64")]
    folders = [session.cache_dir.absolute() / target for target in native]
    for folder in folders:
        pins = folder.with_suffix(".txt")
        with pins.open("w") as file:
            export = ["export", folder.name, "--format=requirements"]
            session.run("vllm-images", *export, stdout=file, stderr=None)
        version = json.loads(Path(f"lockfiles/{folder.name}.lock.json").read_bytes())["python"]
        session.run("uv", "venv", "-q", "--allow-existing", "--python", version, folder)
        session.run("uv", "pip", "sync", "-q", "--python", folder / "bin/python", pins)
    triton = next(folders[-1].glob("lib/*/site-packages/triton/backends/nvidia/bin"))
    env = {
        "VLLM_IMAGES_TEST_PYTHONS": ":".join(str(folder / "bin/python") for folder in folders),
        "PATH": f"{os.environ['PATH']}:{triton}",  # for cuobjdump
    }
    session.run("pytest", "-m", "real", *session.posargs, env=env)


def unpack(session: nox.Session, target: str | Path, folder: Path) -> Path:
    """The image as a folder, which Apptainer runs without FUSE."""
    sif, sandbox = folder / "image.sif", folder / "image"
    session.run("vllm-images", "sif", target, "--output", sif)
    # `apptainer build --sandbox` fails for a root that lacks a capability, as in a container.
    ask = "from vllm_images.images.formats.sif import SQUASHFS_OFFSET as at; print(at)"
    offset = str(session.run("python", "-c", ask, silent=True)).strip()
    session.run("unsquashfs", "-q", "-n", "-o", offset, "-d", sandbox, sif, external=True)
    sif.unlink()
    return sandbox


def add_engine_session(name: str, target: str, marks: str, purpose: str) -> None:
    def run(session: nox.Session) -> None:
        prepare_tests(session)
        # Not under the checkout, since an ordinary user runs Apptainer in these tests.
        with tempfile.TemporaryDirectory(prefix="vllm-images-", dir="/var/tmp") as scratch:
            os.chmod(scratch, 0o755)
            layout = Path(scratch, "layout")
            session.run("vllm-images", "load", target, "--engine", "docker")
            session.run("vllm-images", "build", target, "--output", layout)
            sandbox = unpack(session, target, Path(scratch))
            env = {"VLLM_IMAGES_TEST_TARGET": str(layout), "VLLM_IMAGES_TEST_SANDBOX": str(sandbox)}
            session.run("pytest", *WORKERS, "-m", marks, *session.posargs, env=env)

    run.__doc__ = purpose
    nox.session(name=name)(run)


for target in TARGETS:
    purpose = f"Test the launch against {target}'s real vLLM on the CPU. Needs Docker and 35 GB."
    add_engine_session(f"engine-{target}", target, "engine and not slow", purpose)
    add_engine_session(f"engine-all-{target}", target, "engine", "The same, with the slow tests.")


@nox.session
def gpu(session: nox.Session) -> None:
    """Test an image on this machine's GPU, under Apptainer or Docker: `-- --target cu128`."""
    prepare_tests(session)
    session.run("pytest", "-n", "auto", "--maxprocesses=4", "tests/gpu", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy (strict) and import-linter on the source."""
    session.install("-q", "-e", ".[lint]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session: nox.Session) -> None:
    """Generate docs/commands.md from the commands' help."""
    session.install("-q", "-e", ".")
    session.run("python", "buildscripts/write_command_reference.py")


@nox.session
def bench(session: nox.Session) -> None:
    """Time this builder beside images/Dockerfile on cu128. Needs Docker and about 55 GB."""
    session.install("-q", "-e", ".")
    session.run("python", "-m", "benchmarks.routes", *session.posargs)


@nox.session(python=False)
def sign(session: nox.Session) -> None:
    """Sign published images with cosign: `-- REPO@DIGEST`."""
    session.run("cosign", "sign", "--yes", *session.posargs, external=True)
