"""`serve`, `job` and `deploy` render one launch."""

import csv
import json
import os
import shutil
import stat
import subprocess
import sys

import pytest

import vllm_images
from support import model_configs as known
from support.cli import run_json
from support.hub import hub  # noqa: F401
from support.published import make_image
from support.stand_in import MODEL, cluster_path, unpacked_image, write_program
from vllm_images.api.servers import prepared_server, preview_server
from vllm_images.core.store import Store
from vllm_images.errors import BadInput, FaultFound
from vllm_images.serving.engines.ports import free_port, reserved
from vllm_images.serving.launch import Address, LaunchRequest, Sizes

CONFIG = "port: 9123\nserved-model-name: chat\nssl-certfile: ../cert.pem\ntensor-parallel-size: 2\n"
FLAGS = ["--config=../vllm.yaml", "--max_model_len", "64"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The model and the files are outside the current folder, so each needs a mount of its own."""
    shutil.copytree(MODEL, tmp_path / "model")
    (tmp_path / "vllm.yaml").write_text(CONFIG)
    (tmp_path / "cert.pem").touch()
    unpacked_image(tmp_path / "work/image")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", cluster_path(tmp_path / "bin"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("VLLM_IMAGES_CACHE", str(tmp_path / "store"))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return tmp_path


def served(**request):
    request = LaunchRequest(**{"model": "../model", **request})
    return preview_server(vllm_images.resolve("image"), request, "apptainer")


def job(**request):
    return vllm_images.job("image", **{"model": "../model", "scheduler": "pbs", **request})


def engine_words_of(script, home):
    """What the job really gives to its engine."""
    record = f"import json, sys; json.dump(sys.argv[1:], open({str(home / 'argv')!r}, 'w'))"
    (home / "record.py").write_text(record)
    write_program(home / "bin", "apptainer", f'exec {sys.executable} {home}/record.py "$@"')
    subprocess.run(["bash", "-c", script], check=True, capture_output=True, timeout=60)
    return json.loads((home / "argv").read_text())


def command_and_inputs(argv):
    mounts = csv.reader(word for word in argv if word.startswith("type=bind"))
    inputs = {fields[1].removeprefix("source=") for fields in mounts if "readonly" in fields}
    return argv[argv.index("vllm") :], inputs


def test_all_three_give_vllm_the_same_arguments_and_mounts(home):
    request = {"host": "0.0.0.0", "replicas": 2}
    server = served(words=FLAGS, **request)
    command, inputs = command_and_inputs(server.invocation.argv)
    assert inputs == {str(home / name) for name in ("model", "vllm.yaml", "cert.pem")}
    assert (server.url, server.model) == ("https://127.0.0.1:9123/v1", "chat")
    assert "--tensor-parallel-size 2 --data-parallel-size 2" in " ".join(command)

    script = job(words=FLAGS, **request).script
    assert command_and_inputs(engine_words_of(script, home)) == (command, inputs)

    def deploy(format):
        image = make_image(Store()).path
        return vllm_images.deploy(image, "../model", flags=FLAGS, format=format, **request).objects

    [service] = deploy("compose")[0]["services"].values()
    assert service["command"] == command
    assert {m["source"] for m in service["volumes"] if m["type"] == "bind"} == inputs
    _, deployment, _, config_map = deploy("kubernetes")
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["args"] == command
    assert {m["mountPath"] for m in container["volumeMounts"] if m.get("readOnly")} == inputs
    assert list(config_map["data"].values()) == [CONFIG]


def test_a_key_in_the_config_file_is_in_no_manifest_or_script(home):
    (home / "vllm.yaml").write_text("api-key: open-sesame\n")
    assert (
        "open-sesame"
        not in vllm_images.deploy(make_image(Store()).path, "../model", flags=FLAGS).yaml
    )
    with pytest.raises(BadInput, match="VLLM_API_KEY is a secret"):
        job(words=FLAGS)


def test_a_file_that_only_the_container_has_is_left_to_it(home):
    image, flags = make_image(Store()).path, ["--config", "/data/vllm.yaml"]
    with pytest.raises(BadInput, match="there is no file"):
        vllm_images.deploy(image, "../model", flags=flags)
    assert (
        "/data/vllm.yaml"
        in vllm_images.deploy(image, "../model", flags=flags, volumes=["a:/data"]).yaml
    )
    (home / "vllm.yaml").write_text("port: 9123")
    assert (
        "port: 9123"
        in vllm_images.deploy(image, "../model", flags=flags, binds=[f"{home}:/data"]).yaml
    )


def test_deploy_builds_nothing_and_says_that_a_tag_is_not_pinned(home):
    found = vllm_images.deploy("cu130", "../model", repo="registry.example/vllm")
    assert (found.image, found.digest) == ("registry.example/vllm:cu130", None)
    assert not list((home / "store").glob("blobs/*/*"))


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("0.10.2", "--data-parallel-backend ray --data-parallel-size-local 1"),
        ("0.19.1", "--nnodes 2"),
    ],
)
def test_replicas_on_several_nodes_get_the_backend_that_they_need(home, version, flags):
    unpacked_image(home / "other", version)
    for asked in ({"words": ["-dp", "2"]}, {"replicas": 2}):
        written = vllm_images.job(
            home / "other", model="../model", scheduler="pbs", nodes=2, **asked
        )
        assert flags in " ".join(written.job.task.launch.arguments.words)


@pytest.mark.parametrize(
    ("version", "model", "refused"),
    [
        ("0.10.2", "dense", True),
        ("0.10.2", "moe", True),
        ("0.19.1", "dense", True),
        ("0.19.1", "moe", False),
        ("0.36.0", "dense", False),
    ],
)
def test_replicas_that_each_take_two_nodes(home, version, model, refused):
    image = unpacked_image(home / "other", version)
    asked = {"model": str(MODEL.with_name(model)), "scheduler": "pbs", "nodes": 4, "replicas": 2}
    if refused:
        with pytest.raises(BadInput, match="cannot spread 2 replicas over 4 nodes"):
            vllm_images.job(image, **asked)
    else:
        assert vllm_images.job(image, **asked).job.task.launch.sizes == Sizes(1, 2, 2)


def test_serve_makes_a_private_key_that_its_example_reads(home):
    previous = os.umask(0)
    try:
        request = LaunchRequest(model="../model", port=free_port())
        with prepared_server(vllm_images.resolve("image"), request, "apptainer") as server:
            assert stat.S_IMODE(server.key_file.stat().st_mode) == 0o600
            assert server.invocation.env["APPTAINERENV_VLLM_API_KEY"] == server.key
            assert server.key not in server.example + server.invocation.to_shell()
            write_program(home / "bin", "curl", 'cat "${5#@}"')
            header = subprocess.check_output(["bash", "-c", server.example], text=True)
            assert header == f"Authorization: Bearer {server.key}\n"
    finally:
        os.umask(previous)
    assert not server.key_file.exists()


def test_no_key_also_leaves_out_one_that_is_exported(home, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "exported")
    server = served(key=False)
    assert server.invocation.env["APPTAINERENV_VLLM_API_KEY"] == ""
    assert "RequireKey" not in server.invocation.to_shell()


def test_a_port_that_a_starting_server_has_chosen_is_taken(home):
    port = free_port()
    with reserved(Address("127.0.0.1", port)):
        with pytest.raises(BadInput, match="another server is starting"):
            vllm_images.serve("image", "../model", port=port)
        argv = engine_words_of(job(port=port).script, home)
    assert int(argv[argv.index("--port") + 1]) > port


def test_a_jobs_folder_and_output_are_private_under_any_umask_or_acl(home):
    subprocess.run(["setfacl", "-d", "-m", "u:nobody:rwx,o::rx", "."], check=True)
    script = job(model=None, words=["echo", "a private answer"]).script
    with open("scheduler.out", "w") as output:
        subprocess.run(["bash", "-c", script], stdout=output, umask=0, check=True)
    [folder] = (home / "work").glob("vllm-job-*")
    for path in (folder, home / "work/scheduler.out"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_with_no_gpu_serve_refuses_before_it_builds(home, monkeypatch):
    if os.path.exists("/proc/driver/nvidia/version"):
        pytest.skip("this machine has a GPU")
    error = run_json("serve", "cu130", "--model", "../model", exit_code=3)["error"]
    assert ("no-gpu-visible" in error["message"], "--cpu" in error["fix"]) == (True, True)
    assert not list((home / "store").glob("blobs/*/*"))


@pytest.mark.parametrize("engine", ["docker", "podman", "apptainer", "singularity", "enroot"])
def test_cpu_asks_for_the_plugin_and_for_no_gpu(home, engine):
    request = LaunchRequest(model="../model", cpu=True)
    command = preview_server(vllm_images.resolve("cu128"), request, engine).invocation.to_shell()
    assert "VLLM_IMAGES_CPU=" in command
    assert not any(flag in command for flag in ("--gpus", "--nv", "nvidia.com/gpu"))


def test_a_job_on_the_cpu_asks_the_scheduler_for_no_gpu(home):
    for asked in ({}, {"model": None, "words": ["true"]}):
        script = job(cpu=True, site="polaris", account="lab", **asked).script
        assert ("VLLM_IMAGES_CPU=1" in script, "ngpus" in script) == (True, False)


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ({**known.LLAMA_8B, "quantization_config": {"quant_method": "fp8"}}, [], "with fp8"),
        (known.LLAMA_8B, ["-q", "bitsandbytes"], "quantized with bitsandbytes"),
        ({**known.LLAMA_8B, "linear_num_key_heads": 16}, [], "linear attention"),
        (known.LLAMA_8B, [], r"needs about 3\d\.\d+ GB of memory, and there is 17\.18 GB"),
    ],
)
def test_a_model_that_the_cpu_cannot_run_is_refused_by_name(home, config, words, message):
    (folder := home / "large").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    with pytest.raises(FaultFound, match=f"large .*{message}"):
        job(model=known.model_folder(folder, config), cpu=True, memory="16G", words=words)


def test_replicas_of_a_mixture_of_experts_are_refused_on_the_cpu(home):
    with pytest.raises(FaultFound, match="would share its experts"):
        served(model=str(MODEL.with_name("moe")), cpu=True, replicas=2)


def test_serve_downloads_on_this_machine_and_starts_when_the_hub_is_down(home, hub):  # noqa: F811
    def served_model():
        request = LaunchRequest(model="org/name", port=free_port())
        with prepared_server(vllm_images.resolve("image"), request, "apptainer") as server:
            assert server.model == "org/name"
            return server.launch.model

    hub.publish(known.LLAMA_8B, model__safetensors=b"weights")
    assert (served_model().path / "model.safetensors").read_bytes() == b"weights"
    hub.status = 503
    assert served_model().argument == "org/name"  # which vLLM finds in the mounted cache


def quick_flags(home, vllm, *words):
    image = unpacked_image(home / f"work/image-{vllm}-{len(os.listdir())}", vllm)
    request = LaunchRequest(model="../model", quick=True, words=words)
    launch = preview_server(vllm_images.resolve(str(image)), request, "apptainer").launch
    config = launch.arguments.mapping("--compilation-config")
    return config, launch.options.env.get("VLLM_USE_BREAKABLE_CUDAGRAPH")


def test_quick_asks_each_release_for_graphs_without_compilation_in_its_own_words(home):
    assert quick_flags(home, "0.10.2") == ({"level": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, None)
    assert quick_flags(home, "0.19.1") == ({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, None)
    config, breakable = quick_flags(home, "0.36.0")
    assert (config["mode"], breakable) == (0, "1")
    assert config["prefill_cudagraph_capture_token_sizes"][-1] == 512
    with pytest.raises(BadInput, match="no CUDA graphs without compilation"):
        quick_flags(home, "0.8.5")


def test_quick_keeps_the_users_own_graph_sizes(home):
    config, _ = quick_flags(home, "0.36.0", "-cc.cudagraph_capture_sizes", "[1, 8]")
    assert config == {"mode": 0, "cudagraph_capture_sizes": [1, 8]}


@pytest.mark.parametrize(
    "words",
    [["--enforce-eager"], ["-O3"], ["-O", "2"], ["-cc.mode=3"], ["--optimization-level", "1"]],
)
def test_quick_refuses_a_flag_that_chooses_another_mode(home, words):
    with pytest.raises(BadInput, match="both say how the model runs"):
        quick_flags(home, "0.36.0", *words)


def test_quick_reaches_a_job_but_not_its_own_command(home):
    assert "FULL_DECODE_ONLY" in job(quick=True, dry_run=True).script
    with pytest.raises(BadInput, match="has no --quick"):
        job(quick=True, words=["python", "mine.py"])
