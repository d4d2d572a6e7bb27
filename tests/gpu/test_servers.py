"""`serve` and `warm`."""

import json

import pytest

from support import chat
from support.gpu_machine import answers
from support.own_model import adapter_for, check_adapter_and_tool_call
from vllm_images import Workspace


def test_an_adapter_is_served_and_a_tool_is_called(machine, chat_model):
    adapter = adapter_for(chat_model, machine.folder / "adapter")
    with machine.serving(adapter) as ready:
        check_adapter_and_tool_call(ready, chat_model, adapter)


@pytest.mark.needs_gpu
def test_a_colleague_compiles_nothing_after_warm(machine):
    mine, theirs = (
        {
            "VLLM_IMAGES_CACHE": str(machine.folder / name),
            "VLLM_IMAGES_SITE_CACHE": str(Workspace().store.root),
        }
        for name in ("mine", "theirs")
    )
    asked = ("--json", "--model", "dense", "--save", "saved.tar.gz", "--", *machine.share)
    assert json.loads(machine.run("warm", *asked, env=mine))["added"] > 100_000
    machine.run("warm", "--load", "saved.tar.gz", env=theirs)
    with machine.serving("dense", env=theirs) as ready:
        assert answers(ready) == chat.KNOWN_ANSWERS
    assert "Directly load" in (machine.folder / "log").read_text()


@pytest.mark.needs_gpu
def test_a_quick_start_has_graphs_and_compiles_no_model(machine):
    with machine.serving("moe", "--quick") as ready:
        assert answers(ready) == chat.KNOWN_ANSWERS
    log = (machine.folder / "log").read_text()
    assert "Graph capturing finished" in log
    assert "Dynamo bytecode" not in log and "Directly load" not in log


@pytest.mark.whole_gpu
def test_a_server_with_no_flags_takes_the_gpu_and_answers(machine, chat_model):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with machine.serving(chat_model, flags=[]) as ready:
        pieces = chat.streamed(chat.client_of(ready), ready["model"], question, max_tokens=12)
    assert "Paris" in "".join(pieces)
