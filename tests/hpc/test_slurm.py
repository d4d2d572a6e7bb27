"""Generated scripts under a real Slurm."""

import filecmp
import os
import shutil
import stat

import pytest

from support.cli import COMMAND
from support.stand_in import AWKWARD, job_script, logged, processes_with, vllm_arguments, wait_for
from vllm_images.core.store import Store
from vllm_images.core.workspace import Workspace
from vllm_images.images.sif.convert import make_sif


def submit(slurm, project, *arguments):
    return slurm.run(*COMMAND, "job", "image", "--submit", *arguments, cwd=project).strip()


def test_one_node_runs_the_command_with_what_was_asked_for(slurm, project):
    asked = (
        "--account",
        "my-lab",
        "--queue",
        "gpu",
        "--time",
        "1h30m",
        "--gpus",
        "2",
        "--cpus",
        "2",
    )
    command = ("bash", "-c", 'printf "%s|" "$1"', "-", AWKWARD)
    job = submit(slurm, project, *asked, "--", *command)

    assert slurm.wait(job) == ("COMPLETED", 0)
    fields = slurm.show(job)
    assert [fields[name] for name in ("Account", "TimeLimit")] == ["my-lab", "01:30:00"]
    assert (project / f"vllm-job-{job}/rank-0.log").read_text() == f"{AWKWARD}|"
    assert fields["TresPerNode"].endswith("gpu:2")


def test_two_nodes_take_rank_and_address_from_slurm(slurm, project):
    show = "echo $SLURMD_NODENAME $NODE_RANK/$NNODES $VLLM_HOST_IP $MASTER_ADDR"
    job = submit(slurm, project, "--nodes", "2", "--", "bash", "-c", show)

    assert slurm.wait(job) == ("COMPLETED", 0)
    logs = [(project / f"vllm-job-{job}/rank-{rank}.log").read_text() for rank in (0, 1)]
    assert logs == ["n1 0/2 127.0.0.2 127.0.0.2\n", "n2 1/2 127.0.0.3 127.0.0.2\n"]


def test_a_failed_rank_ends_the_job_and_is_explained(slurm, project):
    job = submit(
        slurm, project, "--nodes", "2", "--model", "model", "--env", "FAKE_VLLM=follower-fails"
    )

    assert slurm.wait(job) == ("FAILED", 1)
    output = (project / f"slurm-{job}.out").read_text()
    assert "Rank 1 on n2 failed" in output
    assert "out-of-memory" in output
    assert not processes_with(str(project / "model"))
    assert not (project / f"vllm-job-{job}/api-key").exists()


def test_a_server_on_two_nodes_has_a_private_key_and_ends_when_cancelled(slurm, project):
    job = submit(slurm, project, "--nodes", "2", "--gpus", "2", "--model", "model")
    folder = project / f"vllm-job-{job}"
    wait_for(logged(folder / "rank-0.log", "startup complete\n"))
    wait_for(logged(folder / "rank-1.log", "ARGV"))

    key = (folder / "api-key").read_text().strip()
    assert stat.S_IMODE((folder / "api-key").stat().st_mode) == 0o600
    assert not processes_with(key)
    tunnel, _, request = (folder / "connect.txt").read_text().splitlines()[1:]
    assert "-L 8000:127.0.0.1:8000" in tunnel
    assert (
        slurm.run("bash", "-c", request, env={"VLLM_API_KEY": key, "no_proxy": "*"}) == "answered"
    )
    follower = vllm_arguments((folder / "rank-1.log").read_text())
    assert "--headless" in follower
    assert follower[follower.index("--master-addr") + 1] == "127.0.0.2"

    slurm.run("scancel", job)
    assert slurm.wait(job)[0] == "CANCELLED"
    assert not processes_with(str(project / "model"))
    assert not [
        file for file in project.rglob("*") if file.is_file() and key.encode() in file.read_bytes()
    ]


def test_a_refusal_by_sbatch_is_passed_on(slurm, project):
    arguments = ("job", "image", "--submit", "--json", "--queue", "absent", "--", "true")
    assert "invalid partition" in slurm.run(*COMMAND, *arguments, cwd=project, check=False)


def run_as_user(slurm, user, folder, script, seconds):
    user.own(folder)
    env = {**user.env, "PATH": os.environ["PATH"]}  # the job is the user's already
    job = slurm.run(*user.prefix, "sbatch", "--parsable", input=script, cwd=folder, env=env)
    ended = slurm.wait(job.strip(), seconds)
    output = (folder / f"slurm-{job.strip()}.out").read_text()
    assert ended == ("COMPLETED", 0), output
    return output


def test_the_job_converts_the_image_on_the_node_and_keeps_it(
    slurm, user, unpacked, serving_image, monkeypatch
):
    """As an ordinary user, with no network, and with a host's Python settings."""
    folder = user.folder()
    store = folder / AWKWARD.replace(",", ":")
    shutil.copytree(Store().root / "toolchains", store / "toolchains", symlinks=True)
    layout = shutil.copytree(serving_image.path, folder / "a:layout")
    env = {**user.env, "VLLM_IMAGES_CACHE": store}
    arguments = (layout, "--scheduler", "slurm", "--gpus", "0", "--env", "CC=mine", "--")
    script = job_script(folder, *arguments, "bash", "-c", 'echo "<$CC|$CXX>"', env=env)
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setenv("PYTHONHOME", "/no/such/python")
    monkeypatch.setenv("APPTAINER_UNSQUASH", "1")  # works where users may not open /dev/fuse

    assert "<mine|>" in run_as_user(slurm, user, folder, script, 900)
    monkeypatch.delenv("PYTHONHOME")
    assert sorted(file.name for file in folder.glob("*.sif*")) == ["stand-in.sif"]
    assert filecmp.cmp(folder / "stand-in.sif", make_sif(serving_image, Workspace()), False)
    assert "convert" not in job_script(folder, *arguments, "true", env=env)


@pytest.mark.engine
@pytest.mark.slow
def test_the_cu128_script_forms_a_ray_cluster_of_two_nodes(slurm, user, sandbox, vllm_version):
    if vllm_version >= (0, 11, 1):
        pytest.skip("this vLLM joins its nodes without Ray")
    folder = user.folder()
    (folder / "where.py").write_text(
        "import ray\n"
        "ray.init()\n"
        "where = ray.remote(num_cpus=0)(lambda: ray.util.get_node_ip_address())\n"
        "nodes = sorted(node['NodeManagerAddress'] for node in ray.nodes())\n"
        "tasks = [where.options(resources={f'node:{ip}': 0.1}).remote() for ip in nodes]\n"
        "print('ran on', *ray.get(tasks))\n"
    )
    arguments = ("--scheduler", "slurm", "--nodes", "2", "--gpus", "0", "--", "python", "where.py")
    env = {**user.env, "VLLM_IMAGES_CACHE": folder / "store"}
    script = job_script(folder, sandbox, *arguments, env=env)

    assert "ran on 127.0.0.2 127.0.0.3" in run_as_user(slurm, user, folder, script, 600)
    job = next(folder.glob("vllm-job-*")).name.rpartition("-")[2]
    assert not processes_with(f"/tmp/vllm-ray-{job}")
    assert not os.path.exists(f"/tmp/vllm-ray-{job}")
