"""Jobs that serve with the real vLLM, under a real Slurm and as an ordinary user."""

import json
import os
import shutil
import sys

import pytest

from support import chat
from support.slurm import slurm  # noqa: F401
from support.stand_in import TOP, job_script, processes_with, wait_for


@pytest.fixture
def submit(slurm, user, sandbox):  # noqa: F811
    """Gives the job's id and its folder. The job is cancelled afterwards."""
    folder, jobs = user.folder(), []
    shutil.copytree(TOP / "models/dense", folder / "model")

    def submit(*arguments):
        env = {**user.env, "VLLM_IMAGES_CACHE": folder / "store"}
        ours = ("--scheduler", "slurm", "--cpu", "--model", "model", "--env", "OMP_NUM_THREADS=1")
        script = job_script(folder, sandbox, *ours, *arguments, env=env)
        user.own(folder)
        env = {**user.env, "PATH": os.environ["PATH"]}  # the job is the user's already
        sbatch = (*user.prefix, "sbatch", "--parsable")
        jobs.append(slurm.run(*sbatch, input=script, cwd=folder, env=env).strip())
        return folder / f"vllm-job-{jobs[-1]}"

    yield submit
    for job in jobs:
        slurm.run("scancel", job)
        slurm.wait(job)
    assert not processes_with(str(folder / "model"))
    assert not list(folder.rglob("api-key"))


def answers_of(cluster, job):
    """The server's URL, and what it answers with the job's key."""
    wait_for(lambda: (job / "address").exists() or (job / "status").exists(), 600)
    assert (job / "address").exists(), "".join(log.read_text() for log in job.glob("*.log"))
    url = (job / "address").read_text().split()[1]
    key = {"OPENAI_API_KEY": (job / "api-key").read_text().strip()}
    return url, json.loads(
        cluster.run(sys.executable, chat.__file__, f"{url}/v1", "model", env=key)
    )


def test_two_jobs_that_start_at_once_on_one_node_take_two_ports(slurm, submit):  # noqa: F811
    jobs = [submit("--cpus", "1", "--no-check") for _ in range(2)]
    found = dict(answers_of(slurm, job) for job in jobs)
    assert found == {f"http://127.0.0.1:{port}": chat.KNOWN_ANSWERS for port in (8000, 8001)}


@pytest.mark.parametrize(
    "spread",
    [
        pytest.param([], id="split"),
        pytest.param(["--replicas", "2"], id="replicas", marks=pytest.mark.slow),
        pytest.param(["--", "-tp", "4", "-pp", "1"], id="two-ranks-each", marks=pytest.mark.slow),
    ],
)
def test_one_server_on_two_nodes(slurm, submit, spread):  # noqa: F811
    job = submit("--nodes", "2", "--cpus", "2", *spread)
    assert answers_of(slurm, job)[1] == chat.KNOWN_ANSWERS
    assert (job / "rank-1.log").stat().st_size
