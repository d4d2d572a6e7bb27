"""The image by itself: the smoke test, and the shortcuts that only a GPU takes."""

import json

import pytest

from probe.families import FAMILIES
from probe.samples import write_model
from support.cli import run_cli


def is_promised(machine, name):
    family = FAMILIES[name]
    folder = machine.folder / name / family.config["model_type"]
    write_model(family, folder)
    asked = ("--model", folder, "--dry-run", "--", "--load-format", "dummy")
    return run_cli("serve", *machine.image, *asked, cwd=machine.folder).returncode == 0


def test_smoke_passes_with_the_families(machine, pytestconfig):
    families = [] if machine.cpu else [name for name in FAMILIES if is_promised(machine, name)]
    assert machine.cpu or "qwen3-moe" in families
    reports = pytestconfig.option.reports.absolute()
    reports.mkdir(parents=True, exist_ok=True)
    file = reports / f"{machine.target.rpartition('/')[2]}.json"
    on_gpu = [] if machine.cpu else ["--require-gpu", "--families", *families]
    machine.run("smoke", "--report", file, *on_gpu)
    report = json.loads(file.read_bytes())
    passed = {step["name"] for step in report["steps"] if step["status"] == "passed"}
    assert report["device"] == ("cpu" if machine.cpu else "cuda")
    assert {f"family-{name}" for name in families} <= passed


UPLOADS = """
import torch, vllm_images_worker

calls = []
def copy(into, source, **named):
    calls.append(source.is_pinned())
    return torch.Tensor.copy_(into, source, **named)

staged = vllm_images_worker.staging(copy)
torch.set_num_threads(4)
big = torch.randn(9001, 4099).bfloat16()
for source, dtype, is_staged in (
    (big, big.dtype, True),
    (big[17:8000], big.dtype, True),
    (big.to(torch.float8_e4m3fn), torch.float8_e4m3fn, True),
    (big[:, :2048], big.dtype, False),
    (big, torch.float32, False),
    (big[0], big.dtype, False),
):
    whole = torch.zeros(len(source) + 2, *source.shape[1:], dtype=dtype, device="cuda")
    calls.clear()
    staged(whole[1:-1], source)
    whole = whole.float().cpu()
    assert torch.equal(whole[1:-1], source.float()) and not whole[[0, -1]].any()
    assert all(calls) is is_staged
print("same")
"""


@pytest.mark.needs_gpu
def test_weights_arrive_unchanged_through_pinned_memory(machine):
    assert machine.run("run", "--", "python", "-c", UPLOADS) == "same\n"
