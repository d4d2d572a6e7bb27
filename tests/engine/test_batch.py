"""`batch --cpu` and `job --input --cpu`, with the real vLLM."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from support import chat
from support.batches import contents, read_table, write_table
from support.cli import COMMAND
from support.slurm import slurm  # noqa: F401
from support.stand_in import TOP, job_script, wait_for


@pytest.fixture
def folder(user):
    return shutil.copytree(TOP / "models/dense", user.folder() / "model").parent


@pytest.fixture
def start(sandbox, folder):
    """The files are private, so the tool and Apptainer run as one user, in a namespace."""
    env = {"VLLM_IMAGES_CACHE": f"{folder}/store", "HF_HOME": f"{folder}/hf", "TMPDIR": str(folder)}
    os.chown(folder, os.getuid(), -1)
    started = []

    def start(*arguments):
        command = ["unshare", "-Ur", *COMMAND, "batch", sandbox, "--engine", "apptainer", "--cpu"]
        command += ["--model", "model", "--env", "OMP_NUM_THREADS=1", "--json", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(command, env=os.environ | env, cwd=folder, process_group=0, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def finish(process):
    result, log = process.communicate()
    assert process.returncode == 0, result + log
    return json.loads(result), log


@pytest.mark.parametrize(
    ("suffix", "kills"), [("parquet", 1), pytest.param("csv", 3, marks=pytest.mark.slow)]
)
def test_each_row_is_answered_once_however_often_it_is_killed(start, folder, suffix, kills):
    chance = random.Random(kills)
    questions = [*chance.choices(list(chat.ANSWER_TO), k=60 * kills), "Too long. " * 300]
    write_table(folder / f"in.{suffix}", [{"n": n, "question": q} for n, q in enumerate(questions)])
    asked = ["--input", f"in.{suffix}", "--output", f"out.{suffix}", "--prompt", "{question}"]
    asked += ["--temperature", "0", "--resume", "--", "--max-num-seqs", "2"]

    def kept():
        journals = folder.glob("*.parts/answers-*/*.journal")
        return [line.split()[0] for file in journals for line in file.read_text().splitlines()]

    for _ in range(kills):
        process, enough = start(*asked), len(kept()) + chance.randrange(1, 20)
        wait_for(lambda: len(kept()) >= enough or process.poll() is not None, 900)  # noqa: B023
        time.sleep(chance.random() / 20)
        assert process.poll() is None, process.communicate()
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    assert len(set(before := kept())) == len(before)

    result, log = finish(start(*asked))
    assert f"Answering {len(questions) - len(before)} of the {len(questions)} requests" in log
    assert (result["complete"], result["errors"]) == (True, 1)
    *rows, refused = read_table(folder / f"out.{suffix}")
    assert [(int(row["n"]), row["answer"]) for row in rows] == [
        (number, chat.ANSWER_TO[question]) for number, question in enumerate(questions[:-1])
    ]
    assert {row["finish_reason"] for row in rows} == {"stop"}
    assert "256" in refused["error"]


@pytest.mark.slow
def test_embeddings(start, folder):
    write_table(folder / "in.csv", [{"text": text} for text in ("Paris", "Tokyo", "Paris")])
    asked = ["--input", "in.csv", "--output", "out.parquet", "--prompt", "{text}"]
    finish(start(*asked, "--", "--runner", "pooling", "--convert", "embed"))
    first, other, same = (row["answer"] for row in read_table(folder / "out.parquet"))
    assert (len(first), same) == (128, pytest.approx(first, abs=1e-3))
    assert other != pytest.approx(first, abs=1e-2)


@pytest.mark.parametrize(
    "spread",
    [[], pytest.param(["--nodes", "2", "--replicas", "2"], marks=pytest.mark.slow)],
    ids=["one", "replicas"],
)
def test_a_job_answers_requests_in_openais_format(slurm, user, sandbox, folder, spread):  # noqa: F811
    choice = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [17, 18]}}}
    requests = [{"messages": dialogue["messages"]} for dialogue in chat.DIALOGUES]
    requests += [
        {**requests[0], "response_format": choice},
        {"url": "/v1/embeddings", "input": "a"},
    ]
    write_table(folder / "in.jsonl", requests)
    env = {**user.env, "VLLM_IMAGES_CACHE": folder / "store"}
    asked = ("--scheduler", "slurm", "--cpu", "--model", "model", "--env", "OMP_NUM_THREADS=1")
    asked += ("--input", "in.jsonl", "--temperature", "0", "--cpus", "2", "--no-check", *spread)
    script = job_script(folder, sandbox, *asked, env=env)
    user.own(folder)
    env = {**user.env, "PATH": os.environ["PATH"]}  # the job is the user's already
    job = slurm.run(*user.prefix, "sbatch", "--parsable", input=script, cwd=folder, env=env).strip()
    assert slurm.wait(job, 900) == ("COMPLETED", 0), (folder / f"slurm-{job}.out").read_text()

    *said, chosen, refused = contents(output := folder / f"vllm-job-{job}/results.jsonl")
    assert (said, json.loads(chosen) in (17, 18), refused) == (chat.KNOWN_ANSWERS, True, None)
    first, *_, last = read_table(output)
    assert list(first) == ["id", "custom_id", "response", "error"]
    assert list(first["response"]) == ["status_code", "request_id", "body"]
    assert (first["response"]["body"]["model"], last["response"]["status_code"] // 100) == (
        "model",
        4,
    )
