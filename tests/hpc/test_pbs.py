"""PBS scripts, run with a node file and the variables that PBS sets."""

import json
import os
import subprocess

import pytest

from support.batches import answered
from support.cli import run_cli, run_json
from support.stand_in import (
    AWKWARD,
    job_script,
    logged,
    processes_with,
    vllm_arguments,
    wait_for,
    write_program,
)
from vllm_images.serving.engines.ports import free_port


def start(project, *arguments, nodes=("127.0.0.2",), env=None):
    script = project / "job.pbs"
    script.write_text(job_script(project, "image", "--scheduler", "pbs", *arguments, env=env))
    (project / "nodes").write_text("".join(f"{node}\n" for node in nodes))
    pbs = {
        "PBS_JOBID": "4242.server.example",
        "PBS_NODEFILE": str(project / "nodes"),
        "PBS_O_WORKDIR": str(project),
        "PBS_O_HOST": "login.example",
    }
    return subprocess.Popen(
        ["bash", script],
        cwd="/",
        env={**os.environ, **pbs, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(job):
    output = job.communicate(timeout=60)[0]
    return job.returncode, output


def log(project, rank=0):
    return (project / f"vllm-job-4242/rank-{rank}.log").read_text()


def test_words_and_values_stay_text_and_the_exit_code_is_the_commands(project):
    hostile = AWKWARD + "\n#PBS -A other\nEND\\"
    command = ("bash", "-c", 'printf "%s|" "$1" "$X" "$PWD"; exit 7', "-", hostile)
    assert finish(start(project, "--env", f"X={hostile}", "--", *command))[0] == 7
    assert log(project) == f"{hostile}|{hostile}|{project}|"
    assert "\n#PBS -A" not in (project / "job.pbs").read_text()


def test_pick_uses_the_gpus_that_a_job_met(project, tmp_path):
    env = {"VLLM_IMAGES_CACHE": str(tmp_path / "store")}
    assert finish(start(project, "--", "true", env=env))[0] == 0
    [record] = (tmp_path / "store/hosts").iterdir()
    assert record.read_text().count("570.124.06") == 4
    if not os.path.exists("/dev/nvidiactl"):
        picked = run_json("pick", env=env)
        assert picked["target"] == "cu128"
        [cu130] = (each for each in picked["candidates"] if each["target"] == "cu130")
        assert "forward compatibility" in str(cu130["findings"]).lower()  # as the driver is 570


@pytest.mark.parametrize("launcher", ["pbsdsh", "pals", "ssh"])
def test_a_failure_on_another_node_ends_the_job(project, launcher):
    (project / "site.toml").write_text(f'launcher = "{launcher}"')
    work = 'echo "$NODE_RANK $ON_NODE $MASTER_ADDR"; ((NODE_RANK)) && exit 9; sleep 600.4242 & wait'
    job = start(
        project,
        *("--site", "site.toml", "--nodes", "2", "--", "bash", "-c", work),
        nodes=("127.0.0.2", "127.0.0.2", "127.0.0.3", "127.0.0.3"),
    )
    assert finish(job)[0] == 9
    assert log(project, 1) == "1 127.0.0.3 127.0.0.2\n"
    assert not processes_with("600.4242")


def test_too_few_nodes_are_refused(project):
    code, output = finish(start(project, "--nodes", "2", "--", "true"))
    assert (code, "needs 2 nodes" in output) == (1, True)


def test_a_batch_on_two_nodes_ends_with_rank_0(project):
    (project / "in.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    arguments = ("--model", "model", "--input", "in.jsonl", "--output", "out.jsonl", "--nodes", "2")
    assert finish(start(project, *arguments, nodes=("127.0.0.2", "127.0.0.3")))[0] == 0
    assert answered(project / "out.jsonl") == ["line-1"]
    assert vllm_arguments(log(project))[:2] == ["serve", str(project / "model")]
    assert not processes_with(str(project / "model"))


def test_smoke_leaves_its_report_for_publish(project, tmp_path):
    write_program(tmp_path / "bin", "smoke", 'echo "$VLLM_IMAGES_DIGEST $1" >"${@: -1}"; exit 1')
    env = {"VLLM_IMAGES_CACHE": str(tmp_path / "store")}
    assert finish(start(project, "--mode", "smoke", env=env))[0] == 1
    [report] = (tmp_path / "store/reports" / ("ab" * 32)).iterdir()
    assert report.read_text() == f"sha256:{'ab' * 32} --require-gpu\n"


def test_a_key_of_ones_own_goes_by_name_and_a_signal_cleans_up(project):
    env = {"VLLM_API_KEY": "my-own-private-key"}
    job = start(project, "--model", "model", "--port", "18431", "--env", "VLLM_API_KEY", env=env)
    folder = project / "vllm-job-4242"
    try:
        wait_for(logged(folder / "rank-0.log", "startup complete"))
        assert (folder / "api-key").read_text() == "my-own-private-key\n"
        # The line that fetches the key passes through two shells.
        fetch = (folder / "connect.txt").read_text().splitlines()[2]
        shell = f'ssh() {{ bash -c "${{*:2}}"; }}; {fetch}; echo "$VLLM_API_KEY"'
        assert subprocess.check_output(["bash", "-c", shell]) == b"my-own-private-key\n"
    finally:
        job.terminate()
    code, output = finish(job)
    assert code == 143
    assert "@login.example" in output
    assert "#PBS -v VLLM_API_KEY\n" in (project / "job.pbs").read_text()
    assert "my-own-private-key" not in output + (project / "job.pbs").read_text()
    assert not (folder / "api-key").exists()
    assert not processes_with(str(project / "model"))


def test_a_sites_modules_proxy_and_scratch_are_set_up(project, tmp_path):
    write_program(tmp_path / "bin", "module", 'echo "module $*"')
    (project / "site.toml").write_bytes(
        b'\xef\xbb\xbfmodules = ["tools/1 $(touch pwned)"]\r\nproxy = "http://proxy.example:3128"\r\n'
        + f'scratch = "{tmp_path}/fast disk"\r\n[env]\r\nNCCL_DEBUG = "INFO"\r\n'.encode()
    )
    show = 'echo "$https_proxy $NCCL_DEBUG"; ls -d "$APPTAINER_TMPDIR"'
    code, output = finish(start(project, "--site", "site.toml", "--", "bash", "-c", show))
    assert code == 0
    assert "module load tools/1 $(touch pwned)\n" in output
    assert log(project).startswith(f"http://proxy.example:3128 INFO\n{tmp_path}/fast disk/")


def test_submit_hands_the_script_to_qsub(project, tmp_path):
    write_program(tmp_path / "bin", "qsub", "cat >submitted; echo 77.server")
    done = run_cli("job", "image", "--scheduler", "pbs", "--submit", "--", "true", cwd=project)
    assert done.stdout == "77.server\n"
    assert (project / "submitted").read_text().startswith("#!/bin/bash\n#PBS -N vllm-command\n")


def test_a_cache_that_was_pruned_while_the_job_waited_is_there_to_mount(project, tmp_path):
    env = {"VLLM_IMAGES_CACHE": str(tmp_path / "store")}
    cache = tmp_path / f"store/compile/user-{os.getuid()}"
    script = job_script(project, "image", "--scheduler", "pbs", "--", "test", "-d", cache, env=env)
    cache.rmdir()
    assert subprocess.run(["bash", "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(("how", "code"), [("compiles", 0), ("refuses", 1), ("fails", 1)])
def test_a_warm_job_ends_after_one_request(project, tmp_path, how, code):
    env = {"FAKE_VLLM": how, "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    words = ("--mode", "warm", "--model", "model", "--no-check", "--port", free_port())
    assert finish(start(project, *words, "--", "--seed", "4243", env=env))[0] == code
    assert (tmp_path / "triton/KEY/add.cubin").exists() == (code == 0)
    assert ("answered 400" in log(project)) == (how == "refuses")
    assert not processes_with("--seed\0" + "4243")
    assert not (project / "vllm-job-4242/api-key").exists()
