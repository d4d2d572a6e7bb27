"""A batch that is cut and resumed."""

import json
import random
import signal
import subprocess

from support import chat
from support.batches import read_table, write_table
from support.cli import COMMAND
from support.gpu_machine import PATIENCE
from support.stand_in import wait_for


def test_each_row_is_answered_once_after_an_interruption(machine):
    folder = machine.folder
    questions = random.Random(0).choices(list(chat.ANSWER_TO), k=60 if machine.cpu else 400)
    write_table(folder / "in.parquet", [{"n": n, "question": q} for n, q in enumerate(questions)])
    asked = ["--model", "dense", "--input", "in.parquet", "--output", "out.parquet", "--json"]
    asked += ["--prompt", "{question}", "--temperature", "0", "--resume"]
    asked += ["--", "--max-num-seqs", "2", *machine.share]

    def kept():
        journals = folder.glob("*.parts/answers-*/*.journal")
        return sum(len(file.read_bytes().splitlines()) for file in journals)

    command = [*COMMAND, "batch", *machine.image, *["--cpu"] * machine.cpu, *asked]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as first:
        wait_for(lambda: kept() >= 10 or first.poll() is not None, PATIENCE)
        first.send_signal(signal.SIGINT)
        log = first.communicate()[0]
    assert 10 <= kept() < len(questions), log

    assert json.loads(machine.run("batch", *asked))["complete"]
    rows = [(row["n"], row["answer"]) for row in read_table(folder / "out.parquet")]
    assert rows == [(number, chat.ANSWER_TO[question]) for number, question in enumerate(questions)]
