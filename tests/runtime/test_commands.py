"""The commands that `run` and `serve` give to each engine."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cli import run_cli, run_json
from support.stand_in import MODEL, need, unpacked_image, write_program
from vllm_images.api.containers import runnable
from vllm_images.api.target import resolve
from vllm_images.core.secrets import is_secret
from vllm_images.core.workspace import Workspace
from vllm_images.errors import BadInput
from vllm_images.serving.container import Bind, Runnable, RunOptions, parse_bind
from vllm_images.serving.engines import detect
from vllm_images.serving.engines.command import invocation, mount_option
from vllm_images.serving.engines.image import from_file
from vllm_images.serving.engines.ports import free_port
from vllm_images.serving.models.location import missing_from, parse_model


@pytest.fixture
def no_engines(tmp_path):
    """An environment in which no real engine can be found."""
    return {"PATH": tmp_path / "bin", "HF_HOME": tmp_path / "hf"}


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (
            "docker",
            ("--gpus all", "--shm-size", f"--user {os.getuid()}:", "--publish 127.0.0.1:8000:8000"),
        ),
        ("podman", ("--device nvidia.com/gpu=all", "--shm-size", "--publish 127.0.0.1:8000:8000")),
        ("apptainer", ("--nv", "--no-eval", "--host 127.0.0.1")),
        ("singularity", ("--nv", "SINGULARITYENV_", "--host 127.0.0.1")),
    ],
)
def test_a_dry_run_needs_no_engine_and_shows_no_secret(engine, expected, no_engines, tmp_path):
    done = run_cli(
        *("serve", "cu128", "--dry-run", "--engine", engine, "--model", MODEL, "--gpus", "2"),
        *("--env", "MY_TOKEN=sesame-1", "--env", "PROXY=http://me:sesame-2@proxy.example"),
        *("--", "--api_key=sesame-3", "--max-model-len", "64"),
        env={**no_engines, "HF_TOKEN": "sesame-4"},
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "sesame" not in done.stdout + done.stderr
    for part in (
        *expected,
        "--tensor-parallel-size 2",
        "VLLM_API_KEY",
        "RequireKey",
        "--max-model-len 64",
    ):
        assert part in done.stdout
    assert f"type=bind,source={MODEL},destination={MODEL},readonly" in shlex.split(done.stdout)


def test_no_engine_is_the_machines_lack_and_a_wrong_name_is_bad_input(no_engines):
    assert run_cli("run", "cu128", "--", "true", env=no_engines).returncode == 3
    assert run_cli("run", "cu999", "--", "true", env=no_engines).returncode == 2


def test_an_engine_that_does_not_answer_is_passed_over(no_engines, tmp_path):
    write_program(tmp_path / "bin", "docker", "echo 'Cannot connect to the daemon' >&2; exit 1")
    write_program(tmp_path / "bin", "podman", "echo 5.0")
    assert run_json("run", "cu128", "--dry-run", env=no_engines)["argv"][:2] == ["podman", "run"]
    done = run_cli("run", "cu128", "--engine", "docker", env=no_engines)
    assert (done.returncode, "Cannot connect" in done.stderr) == (3, True)


@given(st.text(st.sampled_from("a ,\"'=:\\$ü"), min_size=1), st.booleans())
def test_a_mount_is_one_record_whatever_its_name(name, read_only):
    [fields] = csv.reader([mount_option(Bind(Path("/", name), f"/{name}", read_only))])
    assert fields == [
        "type=bind",
        f"source=/{name}",
        f"destination=/{name}",
        *["readonly"] * read_only,
    ]


def test_binds(tmp_path):
    (odd := tmp_path / "a:b,c").mkdir()
    assert parse_bind(str(odd)) == Bind(odd, str(odd))
    assert parse_bind(f"{tmp_path}:ro") == Bind(tmp_path, str(tmp_path), read_only=True)
    assert parse_bind(f"{tmp_path}:/data/:RW") == Bind(tmp_path, "/data")
    for text in ("", "/absent", f"{tmp_path}:data", f"{tmp_path}:/opt", f"{tmp_path}:/a\nb", "/"):
        with pytest.raises(BadInput):
            parse_bind(text)


def test_a_model_of_links_brings_the_folders_that_they_lead_to(tmp_path):
    shutil.copytree(MODEL, tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/config.json").symlink_to("../blobs/config.json")
    binds = parse_model(str(tmp_path / "snapshot")).binds()
    assert [bind.source.name for bind in binds] == ["snapshot", "blobs"]


def test_secrets_are_told_from_settings():
    assert all(is_secret(name, "x") for name in ("HF_TOKEN", "WANDB_API_KEY", "db_password"))
    assert all(is_secret(name, "x") for name in ("PGPASSWORD", "NGROK_AUTHTOKEN", "API_KEY2"))
    assert not any(
        is_secret(name, "x") for name in ("MAX_TOKENS", "TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH")
    )


def test_podman_under_dockers_name_gets_podmans_flags(no_engines, tmp_path):
    write_program(tmp_path / "bin", "docker", """echo '{"host": {"buildahVersion": "1.28"}}'""")
    write_program(tmp_path / "bin", "podman", "echo 5.0")
    assert run_json("run", "cu128", "--dry-run", env=no_engines)["argv"][:2] == ["podman", "run"]


@pytest.mark.parametrize(
    ("info", "hook", "flags"),
    [
        ({"CDISpecDirs": ["specs"]}, False, "--device nvidia.com/gpu=all"),
        (
            {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=all"}]},
            False,
            "--device nvidia.com/gpu=all",
        ),
        ({"CDISpecDirs": ["specs"]}, True, "--gpus all"),
        ({"CDISpecDirs": [], "Runtimes": {"nvidia": {}}}, False, "--gpus all"),
    ],
)
def test_docker_gets_its_gpus_the_way_that_it_offers_them(info, hook, flags, no_engines, tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/nvidia.yaml").touch()
    write_program(tmp_path / "bin", "docker", f"echo '{json.dumps(info)}'")
    if hook:
        write_program(tmp_path / "bin", "nvidia-container-runtime-hook", "")
    shown = run_json("run", "cu128", "--gpus", "all", "--dry-run", env=no_engines, cwd=tmp_path)
    assert flags in shown["command"]


def test_rootless_podman_keeps_the_user_and_their_groups(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    argv = invocation(Runnable("podman", "image", ""), ["id"]).argv
    assert {"--userns=keep-id", "--group-add=keep-groups"} <= set(argv)


@given(st.text(st.sampled_from("a $`\\\"'()&/ü"), min_size=6))
def test_a_script_escapes_a_secret_for_singularity_as_we_do(value):
    call = invocation(Runnable("singularity", "x.sif", ""), [], RunOptions(env={"HF_TOKEN": value}))
    script = " ".join([*call.assignments(), "printenv SINGULARITYENV_HF_TOKEN"])
    seen = subprocess.check_output(["bash", "-c", script], env={"HF_TOKEN": value}, text=True)
    assert seen == call.env["SINGULARITYENV_HF_TOKEN"] + "\n"
    assert call.secrets() == [value]


def test_serve_is_judged_as_pick_judges(no_engines):
    host = ("--gpu", "RTX 4090", "--driver", "550", "--model", MODEL)
    chosen = run_json("pick", *host)["target"]
    shown = run_json("serve", "auto", "--dry-run", *host, env=no_engines)
    assert f"vllm-images:{chosen}" in shown["argv"]
    refusal = run_json("serve", "cu130", "--dry-run", *host, env=no_engines, exit_code=1)["error"]
    assert "driver-too-old" in refusal["message"]
    assert chosen in refusal["fix"]


@pytest.mark.parametrize(
    ("uid", "fuse", "setuid", "unpacks"),
    [
        (7, "/absent", 0, True),
        (7, "/absent", 1, False),
        (7, os.devnull, 0, False),
        (0, "", 0, False),
    ],
)
def test_a_sif_that_cannot_be_mounted_is_unpacked(
    tmp_path, monkeypatch, uid, fuse, setuid, unpacks
):
    write_program(tmp_path / "bin", "apptainer", f"echo APPTAINER_SUID_INSTALL={setuid}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    monkeypatch.setattr(detect, "_FUSE", fuse)
    image = runnable(resolve("cu128", Workspace()), "apptainer", dry_run=True)
    assert ("--unsquash" in invocation(image, ["true"]).argv) == unpacks
    assert not runnable(resolve(unpacked_image(tmp_path / "image")), dry_run=True).unpack


def test_a_folder_that_another_tool_unpacked_is_refused(tmp_path):
    (tmp_path / ".singularity.d").mkdir()
    (tmp_path / ".singularity.d/labels.json").touch()
    with pytest.raises(BadInput, match="not built by vllm-images"):
        from_file(tmp_path)


@pytest.mark.parametrize(
    ("files", "content", "missing"),
    [
        (["model-00001-of-00003.safetensors"], "", "2 of its 3 shards"),
        ([f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)], "", None),
        ([f"model-0000{n}-of-00002.safetensors" for n in (0, 1, 2)], "", None),
        (["model.safetensors", "pytorch_model-00001-of-00002.bin"], "", None),
        (["model.safetensors"], "version https://git-lfs.github.com/spec/v1", "Git LFS pointers"),
    ],
)
def test_weights_that_did_not_all_arrive_are_named(tmp_path, files, content, missing):
    for name in ("config.json", *files):
        (tmp_path / name).write_text(content)
    found = missing_from(tmp_path)
    assert missing in found if missing else found is None


TLS_SERVER = """
import http.server, ssl, sys
address = ("127.0.0.1", int(sys.argv[1]))
server = http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.timeout = 10
server.handle_request()
"""


def test_a_server_with_a_certificate_is_seen_to_be_ready(no_engines, tmp_path):
    need("openssl")
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "health").touch()
    (tmp_path / "server.py").write_text(TLS_SERVER)
    port = free_port()
    start = f'[ "$1" != exec ] || exec {sys.executable} server.py {port}'
    write_program(tmp_path / "bin", "apptainer", start)
    image, flags = unpacked_image(tmp_path / "image"), ("--ssl-certfile", "cert.pem")
    answer = run_json(
        "serve", image, "--model", MODEL, "--port", port, "--", *flags, env=no_engines, cwd=tmp_path
    )
    assert answer["url"] == f"https://127.0.0.1:{port}/v1"
    assert list(answer["startup_seconds"]) == ["API server"]  # the stand-in logs no other phase
