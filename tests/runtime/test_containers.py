"""`run`, `serve` and the entrypoint under real engines."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

import vllm_images
from support.cli import COMMAND, run_cli, run_json
from support.engines import enroot_user, singularity_user
from support.stand_in import AWKWARD, MODEL, need, processes_with
from vllm_images.serving.container import Bind
from vllm_images.serving.engines.command import mount_option
from vllm_images.serving.engines.ports import free_port

IMPORTS = "import numpy, sys; print('clean', sys.flags.no_user_site)"


@dataclass
class Engine:
    name: str
    target: str
    image: str
    env: dict


def docker(target, user):
    need("docker")
    image = vllm_images.load(target, engine="docker").image_id
    return Engine("docker", target, image, {"HF_HOME": user.env["HF_HOME"]})


BOTH = ["apptainer", pytest.param("docker", marks=pytest.mark.docker)]


OTHERS = ["singularity", "podman", "enroot"]
in_every_engine = pytest.mark.parametrize("engine", [*BOTH, *OTHERS], indirect=True)


@pytest.fixture(scope="module", params=BOTH)
def engine(request, user):
    if request.param == "podman":
        return Engine(
            "podman",
            str(request.getfixturevalue("serving_image").path),
            "",
            {**request.getfixturevalue("podman"), "HF_HOME": user.env["HF_HOME"]},
        )
    if request.param in OTHERS:
        user = {"singularity": singularity_user, "enroot": enroot_user}[request.param](user)
        image = request.getfixturevalue("squashfs" if request.param == "enroot" else "unpacked")
        env = {**user.env, "VLLM_IMAGES_CACHE": str(user.folder("store/compile").parent)}
        return Engine(request.param, str(image), str(image), env)
    if request.param == "docker":
        return docker(str(request.getfixturevalue("serving_image").path), user)
    image = str(request.getfixturevalue("unpacked"))
    env = {**user.env, "VLLM_IMAGES_CACHE": str(user.folder("store/compile").parent)}
    return Engine("apptainer", image, image, env)


@pytest.fixture(scope="module", params=BOTH)
def real_engine(request, user):
    if request.param == "docker":
        return docker(str(request.getfixturevalue("layout")), user)
    image = str(request.getfixturevalue("sandbox"))
    return Engine("apptainer", image, image, user.env)


@pytest.fixture(scope="module")
def poison(user):
    """A hostile host's variables. Its files are all under HOME, which is read-only."""
    home = user.folder()
    for site in (home / "modules", home / ".local/lib/python3.13/site-packages"):
        (site / "numpy").mkdir(parents=True)
        (site / "numpy/__init__.py").write_text("raise ImportError('poisoned numpy')")
        (site / "sitecustomize.py").write_text(
            "import sys; print('poisoned site', file=sys.stderr)"
        )
    (home / "cuda").mkdir()
    (home / "cuda/libcudart.so.12").write_text("not a library")
    long = home / ("t" * (149 - len(str(home))))
    long.mkdir()
    user.own(home).chmod(0o555)
    yield {
        "HOME": str(home),
        "PYTHONPATH": str(home / "modules"),
        "LD_LIBRARY_PATH": str(home / "cuda"),
        "CC": "/no/such/cc",
        "CUDA_HOME": "/no/such/cuda",
        "NCCL_NET": "AWS Libfabric",
        "TMPDIR": str(long),
    }
    home.chmod(0o755)


def bare(engine, user, poison, *argv, verb="exec", protected=True):
    """The engine by itself, as somebody without this tool would start it."""
    if engine.name == "apptainer":
        # Apptainer forwards all of the host's variables but this one, which sites then force in.
        forced = {"APPTAINERENV_LD_LIBRARY_PATH": poison["LD_LIBRARY_PATH"]}
        env = {**poison, **forced, "APPTAINER_HOME": poison["HOME"], "HF_HOME": ""}
        if not protected:
            env["VLLM_IMAGES_KEEP"] = ",".join(poison)
        return user.apptainer(verb, engine.image, *argv, env=env)
    home = mount_option(Bind(poison["HOME"], poison["HOME"], read_only=True))
    options = [
        "--rm",
        "--read-only",
        "--tmpfs=/tmp:exec",
        "--network=none",
        "--user=4321",
        "--shm-size=1g",
    ]
    options += ["--mount", home, *(f"--env={name}={value}" for name, value in poison.items())]
    options += [] if protected else ["--entrypoint=env"]
    return subprocess.run(
        ["docker", "run", *options, engine.image, *argv], capture_output=True, text=True
    )


@pytest.mark.parametrize("verb", ["exec", "run"])
def test_a_hostile_host_is_kept_out(engine, user, poison, verb):
    done = bare(engine, user, poison, "python", "-c", IMPORTS, verb=verb)
    assert (done.stdout, "poisoned" in done.stderr) == ("clean 1\n", False)
    check = (
        'mkdir -p "$TRITON_CACHE_DIR" && echo "<$CC$CUDA_HOME$NCCL_NET> $TMPDIR $LD_LIBRARY_PATH"'
    )
    seen = bare(engine, user, poison, "sh", "-c", check, verb=verb).stdout
    assert seen.startswith("<> /tmp ")
    assert poison["HOME"] not in seen


def test_the_same_poison_breaks_an_unprotected_python(engine, user, poison):
    through_path = bare(engine, user, poison, "python", "-c", IMPORTS, protected=False)
    assert "poisoned numpy" in through_path.stderr
    system = ("env", "-u", "PYTHONNOUSERSITE", "-u", "PYTHONPATH", "/usr/bin/python3")
    assert "poisoned numpy" in bare(engine, user, poison, *system, "-c", IMPORTS).stderr


@pytest.mark.engine
@pytest.mark.slow
def test_smoke_passes_in_the_real_image_on_a_hostile_host(real_engine, user, poison):
    done = bare(real_engine, user, poison, "smoke", "--json")
    assert done.returncode == 0, done.stderr
    statuses = [step["status"] for step in json.loads(done.stdout)["steps"]]
    assert "passed" in statuses
    assert "failed" not in statuses
    broken = bare(real_engine, user, poison, "python", "-c", "import vllm", protected=False)
    assert "poisoned numpy" in broken.stderr


def test_flags_alone_start_the_server(engine, user, poison):
    done = bare(engine, user, poison, "--model", AWKWARD, "--seed", "1", verb="run")
    assert json.loads(done.stdout.removeprefix("ARGV")) == ["serve", AWKWARD, "--seed", "1"]


def run(engine, folder, *arguments, env=None):
    words = ("run", engine.target, "--engine", engine.name, *arguments)
    return run_cli(*words, cwd=folder, env=engine.env | (env or {}), stdin=subprocess.DEVNULL)


@in_every_engine
def test_run_keeps_text_as_text_and_lets_named_paths_in(engine, user):
    colon, newline = ("", "") if engine.name == "enroot" else (":", "\n")  # which it is refused
    here, data = user.folder(f"{engine.name}-here-{AWKWARD}"), user.folder(f"data{colon}{AWKWARD}")
    (data / "mine.py").write_text("WORD = 'imported'")
    program = (
        "import json, mine, os, sys; open('made', 'w'); print(json.dumps([mine.WORD, sys.argv[1], "
        "*map(os.getenv, ['X', 'HF_TOKEN', 'VLLM_USE_DEEP_GEMM'])])); sys.exit(42)"
    )
    link = user.top / f"link-{engine.name}"
    link.symlink_to(data)
    options = ("--bind", data, "--bind", f"{link}:/data:ro", "--env", "PYTHONPATH=/data")
    done = run(
        engine,
        here,
        *(*options, "--env", f"X={AWKWARD}{newline}\\", "--", "python", "-c", program, AWKWARD),
        env={"HF_TOKEN": "sesame", "VLLM_USE_DEEP_GEMM": "1"},
    )
    assert done.returncode == 42, done.stderr
    assert json.loads(done.stdout) == ["imported", AWKWARD, f"{AWKWARD}{newline}\\", "sesame", "1"]
    owner = os.getuid() if engine.name in ("docker", "podman") else user.uid
    assert (here / "made").stat().st_uid == owner
    assert not list(user.top.glob("*/pwned"))


@contextmanager
def started(engine, folder, command, *arguments, env=None):
    with subprocess.Popen(
        [*COMMAND, command, engine.target, "--engine", engine.name, *map(str, arguments)],
        env={**os.environ, **engine.env, **(env or {})},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@in_every_engine
def test_run_passes_a_signal_on(engine, user):
    # A busy Podman 4.3 may lose a signal that comes just as its container starts.
    script = 'trap "exit 33" TERM; sleep 2; echo up; while :; do sleep 0.1; done'
    with started(engine, user.folder(), "run", "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == "up\n"
        process.terminate()
        assert process.wait(20) == 33


@in_every_engine
def test_serve_prints_a_request_that_works_and_leaves_nothing(engine, user):
    need("curl")
    port, env = free_port(), {"VLLM_API_KEY": "a-private-key-123", "FAKE_VLLM": "tells-key"}
    arguments = ("--cpu", "--model", MODEL, "--port", port, "--env", "FAKE_VLLM")
    with started(engine, user.folder(), "serve", *arguments, env=env) as process:
        assert f"http://127.0.0.1:{port}/v1" in process.stdout.readline()
        example = ["bash", "-c", process.stdout.readline()]
        assert subprocess.check_output(example, env={**os.environ, **env}) == b"answered"
        assert not processes_with(env["VLLM_API_KEY"])
        again = run_cli("serve", engine.target, *arguments, env=engine.env)
        assert (again.returncode, "Cannot listen" in again.stderr) == (2, True)
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "50% Completed" in log
    assert "the key is ***" in log
    assert not processes_with(f"--port\0{port}")


def test_a_server_that_fails_is_explained(engine, user):
    arguments = ("--json", "--model", MODEL, "--port", free_port(), "--env", "FAKE_VLLM=fails")
    with started(engine, user.folder(), "serve", "--cpu", *arguments) as process:
        answer = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 1
    assert answer["findings"][0]["cause"] == "out-of-memory"


def test_a_command_that_fails_is_explained_and_keeps_its_exit_code(engine, user):
    failure = "torch.OutOfMemoryError: CUDA out of memory."
    done = run(engine, user.folder(), "--", "sh", "-c", f"echo {failure}; exit 7")
    assert (done.returncode, done.stdout) == (7, f"{failure}\n")
    assert "error: out-of-memory" in done.stderr


def test_explain_in_the_image_gets_its_rules_from_the_tool(engine, user):
    folder = user.folder()
    (folder / "job.log").write_text("RuntimeError: The NVIDIA driver on your system is too old\n")
    with started(engine, folder, "run", "--", "explain", "job.log") as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output.split("\n")[0]) == (1, "error: driver-too-old"), errors


def test_the_verbs_run_and_serve(engine, user):
    program = """
import signal, sys, vllm_images
target, engine, model, port = sys.argv[1:]
print(vllm_images.run(target, ["python", "-c", "raise SystemExit(42)"], engine=engine))
def ready(server):
    print(server.url)
    signal.raise_signal(signal.SIGINT)
try:
    vllm_images.serve(target, model, ready=ready, engine=engine, port=int(port), cpu=True)
except KeyboardInterrupt:
    print("stopped")
"""
    port = str(free_port())
    done = subprocess.run(
        [sys.executable, "-c", program, engine.target, engine.name, MODEL, port],
        cwd=user.folder(),
        env=os.environ | engine.env,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["42", f"http://127.0.0.1:{port}/v1", "stopped"], done.stderr
    assert not processes_with(f"--port\0{port}")


@pytest.mark.parametrize("own_path", [[], ["--env=LD_LIBRARY_PATH=/usr/lib"]])
@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_any_user_finds_the_driver_where_gke_mounts_it(engine, driver, own_path):
    """With a read-only root, no ldconfig, and a made-up driver."""
    image = run_json("load", engine.target, "--engine", "podman", env=engine.env)["image"]
    options = ["--rm", "--read-only", "--read-only-tmpfs=false", "--tmpfs=/tmp:exec,mode=1777"]
    options += ["--network=none", "--user=1000730000:0", "--passwd=false", *own_path]
    options += [f"--volume={driver}:/usr/local/nvidia/lib64:ro"]
    options += ["--env=FAKE_DRIVER=570.124.06", "--env=FAKE_SM=80,80"]
    program = (
        "import ctypes, getpass, os; ctypes.CDLL('libnvidia-ml.so.1'); getpass.getuser(); "
        "os.mkdir(folder := os.environ['TRITON_CACHE_DIR']); print(folder)"
    )
    command = ["podman", "run", *options, image, "python", "-c", program]
    folder = subprocess.check_output(command, env=os.environ | engine.env, text=True)
    assert "/nvidia-card-8-sm8.0/" in folder  # so the entrypoint has read it too
