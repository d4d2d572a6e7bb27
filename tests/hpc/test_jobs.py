"""`jobs` and `site init` under a real Slurm."""

import json
import os
import re
import signal
import tomllib
from pathlib import Path

import pytest

from support.batches import answered, computed, needs_three_time_limits, write_requests
from support.cli import COMMAND
from support.stand_in import processes_with, wait_for


@pytest.fixture
def tool(slurm, project, tmp_path):
    """The command's JSON, with a store of its own."""
    env = {"VLLM_IMAGES_CACHE": str(tmp_path / "store"), "SQUEUE_PARTITION": "absent"}

    def tool(*arguments, text=False):
        flags = [] if text else ["--json"]
        at = arguments.index("--") if "--" in arguments else len(arguments)
        argv = [*COMMAND, *arguments[:at], *flags, *arguments[at:]]
        output = slurm.run(*argv, cwd=project, env=env, check=False)
        return output if text else json.loads(output)

    tool.env = env
    yield tool
    # A job that a failed test left would keep the next test's jobs waiting for ever.
    if left := slurm.run("squeue", "--noheader", "--format=%F").split():
        slurm.run("scancel", *set(left), check=False)


def holds(tmp_path):
    return list((tmp_path / "store/holds").iterdir())


def test_submit_list_wait_logs_and_stop(slurm, tool, project, tmp_path):
    server = tool("job", "image", "--submit", "--model", "model", "--gpus", "2")["id"]
    # It needs both nodes, so it waits for the server's.
    script = tool("job", "image", "--nodes", "2", "--gpus", "2", "--", "echo", "ran")["script"]
    by_hand = slurm.run("sbatch", "--parsable", input=script, cwd=project, env=tool.env).strip()

    ready = tool("jobs", "wait", server)
    assert (ready["state"], ready["address"]) == ("ready", "http://127.0.0.1:8000")
    assert slurm.run("curl", "-s", "--noproxy", "*", f"{ready['address']}/health") == "answered"
    wait_for(lambda: "Resources" in slurm.run("squeue"))  # Slurm gives a reason only after a pass
    rows = [line.split() for line in tool("jobs", text=True).splitlines()[1:]]
    assert [row[:6] for row in rows] == [
        [server, "serve", "mine", "model", "ready", "http://127.0.0.1:8000"],
        [by_hand, "command", "-", "-", "queued", "Resources"],
    ]
    assert "Application startup complete\n" in tool("jobs", "logs", server, text=True)
    assert tool("jobs", "wait", by_hand, "--timeout", "0")["state"] == "queued"
    assert len(holds(tmp_path)) == 2

    assert tool("jobs", "stop", server)["state"] == "stopped"
    assert not processes_with(str(project / "model"))
    assert [hold.name.split(".")[1] for hold in holds(tmp_path)] == ["script"]
    assert tool("jobs", "logs", by_hand, "--follow", "--rank", "1", text=True) == "ran\n"
    listed = [(job["state"], job["target"]) for job in tool("jobs")["jobs"]]
    assert listed == [("stopped", "mine"), ("done", "mine")]
    assert "no job" in tool("jobs", "stop", "99999")["error"]["message"]


def test_a_failed_job_is_listed_with_its_cause_and_ends_with_it(tool, project, tmp_path):
    asked = ("--nodes", "2", "--model", "model", "--env", "FAKE_VLLM=follower-fails")
    job = tool("job", "image", "--submit", *asked)["id"]
    tool("jobs", "logs", "--follow")  # the stand-in is ready without its second node
    failed = tool("jobs", "wait")
    assert (failed["id"], failed["state"], failed["detail"]) == (job, "failed", "out-of-memory")
    assert "CUDA out of memory" in tool("jobs", "logs")["log"]
    verdict = (project / f"vllm-job-{job}/verdict.txt").read_text()
    assert "error: out-of-memory" in verdict
    assert (project / f"slurm-{job}.out").read_text().endswith(verdict)
    assert not holds(tmp_path)


def test_a_sharded_batch_that_is_killed_and_resumed_answers_each_request_once(tool, project):
    texts = [f"{'quick' if number < 18 else 'slow'} {number}" for number in range(40)]
    names = write_requests(project / "in.jsonl", texts)
    (project / "slow").touch()
    batch = ("job", "image", "--submit", "--model", "model", "--input", "in.jsonl", "--shards")
    first = tool(*batch, "3")["id"]
    wait_for(lambda: len(computed(project)) == 18)
    assert "still in the queue" in tool(*batch, "3", "--resume")["error"]["message"]
    [job] = wait_for(lambda: [job for job in tool("jobs")["jobs"] if job["answered"] == 18])
    assert (job["shards"], job["rows"]) == (["running"] * 3, 40)
    assert re.match(r"18 of 40 answered, [\d,]+ tokens a second, 0:\d\d:\d\d left", job["detail"])

    # One shard has no time to write anything, as when its node fails.
    [runner] = processes_with(f"{project}/vllm-job-{first}/shard-1/runner\0")
    os.killpg(os.getpgid(runner), signal.SIGKILL)  # the group that this test's job made
    stopped = tool("jobs", "stop", first)
    assert (stopped["state"] in ("stopped", "failed"), stopped["jobs"]) == (True, [first])
    output = project / f"vllm-job-{first}/results.jsonl"
    assert answered(output) == names[:18]

    (project / "slow").unlink()
    tool(*batch, "2", "--resume")
    done = tool("jobs", "wait")
    assert (done["shards"], Path(done["output"])) == (["done"] * 2, output)
    assert answered(output) == names
    assert computed(project) == sorted(texts)


@pytest.mark.slow
def test_a_batch_that_needs_three_time_limits_finishes_by_itself(tool, project):
    needs_three_time_limits(tool, project, "image")


@pytest.mark.slow
def test_a_chain_ends_at_max_jobs_or_when_a_job_answers_nothing(tool, project):
    (project / "slow").touch()
    ids = {}
    for name, texts, most in (("stuck", ["slow"], "9"), ("short", ["a", "slow"], "1")):
        write_requests(project / f"{name}.jsonl", texts)
        asked = ("--input", f"{name}.jsonl", "--time", "1m", "--max-jobs", most)
        ids[name] = tool("job", "image", "--submit", "--model", "model", *asked)["id"]
    for name, reason in (("stuck", "answered nothing"), ("short", "--max-jobs is 1")):
        ended = tool("jobs", "wait", ids[name])
        assert (ended["state"], ended["jobs"]) == ("timed-out", [ids[name]])
        assert reason in ended["detail"]


@pytest.mark.slow
def test_a_batch_that_is_preempted_carries_on_until_it_is_stopped(slurm, tool, project):
    with Path(slurm.env["SLURM_CONF"]).open("a") as settings:
        settings.write("PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n")
        settings.write("PartitionName=urgent Nodes=n1,n2 PriorityTier=9 PreemptMode=OFF\n")
    slurm.run("scontrol", "reconfigure")
    write_requests(project / "in.jsonl", ["a", "slow"])
    (project / "slow").touch()
    first = tool("job", "image", "--submit", "--model", "model", "--input", "in.jsonl")["id"]
    wait_for(lambda: tool("jobs")["jobs"][0]["answered"] == 1)
    slurm.run("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "--wrap", "true", cwd=project)
    wait_for((project / f"vllm-job-{first}/job-2/progress").exists, 180)

    [job] = tool("jobs")["jobs"]
    assert (job["id"], job["state"], len(job["jobs"])) == (first, "running", 2)
    stopped = tool("jobs", "stop", job["jobs"][1])
    assert (stopped["state"], stopped["jobs"]) == ("stopped", job["jobs"])
    assert not slurm.run("squeue", "-h", "-p", "gpu")
    slurm.run("scontrol", "delete", "partition=urgent")


def test_site_init_drafts_a_file_that_job_takes(slurm, tool, project):
    slurm.run("scontrol", "update", "partition=gpu", "MaxTime=2-00:00:00", "MaxNodes=2")
    drafted = tool("site", "init", "here.toml")
    assert tomllib.loads((project / "here.toml").read_text()) == {"format": 1, **drafted["site"]}
    assert drafted["site"]["queues"] == {
        "gpu": {"max_nodes": 2, "max_time": "48:00:00", "gpus_per_node": 2}
    }
    script = tool("job", "image", "--site", "here.toml", "--", "true")["script"]
    for line in ("--partition=gpu", "--gres=gpu:2", "--cpus-per-task=2"):
        assert f"#SBATCH {line}\n" in script
    assert "exists" in tool("site", "init", "here.toml")["error"]["message"]
