"""The PBS scripts that `job` writes, run by bash with no scheduler. The ranks may share a GPU."""

import subprocess

import pytest

from support import chat
from support.gpu_machine import PATIENCE, vllm_version

ON_LOOPBACK = ("--env", "NCCL_SOCKET_IFNAME=lo", "--env", "GLOO_SOCKET_IFNAME=lo")
# It needs a GPU for each rank.
NO_CUSTOM_ALL_REDUCE = "--disable-custom-all-reduce"
OWN_SCRIPT = """
import os, torch, torch.distributed as dist

def total(rank, address):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"tcp://{address}", rank=rank, world_size=2)
    dist.all_reduce(tensor := torch.full((1024,), rank + 1.0, device=device))
    found = f"SUM {tensor.mean().item()} on {device}"
    dist.destroy_process_group()
    return found

if "RAY_ADDRESS" in os.environ:
    import ray
    host, _, port = os.environ["RAY_ADDRESS"].partition(":")
    task = ray.remote(num_gpus=int(torch.cuda.is_available()))(total)
    print(*ray.get([task.remote(rank, f"{host}:{int(port) + 1}") for rank in (0, 1)]))
else:
    print(total(int(os.environ["NODE_RANK"]), "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)))
"""
ON_ONE_GPU = """
import os
from vllm.v1.worker import gpu_worker

class Worker(gpu_worker.Worker):
    def __init__(self, **named):
        os.environ["NCCL_HOSTID"] = f"rank-{named['rank']}"
        super().__init__(**{**named, "local_rank": 0})
"""


@pytest.fixture
def machine(machine):
    if machine.engine not in ("apptainer", "singularity"):
        pytest.skip("a job's script needs Apptainer")
    return machine


def one_gpu(machine):
    return [] if machine.cpu else ["--gpus", "1"]


def test_a_users_script_sums_over_two_ranks(machine):
    (machine.folder / "mine.py").write_text(OWN_SCRIPT)
    with machine.job(*one_gpu(machine), *ON_LOOPBACK, "--", "python", "mine.py", nodes=2) as job:
        assert job.process.wait(PATIENCE) == 0, job.log[-20_000:]
    assert job.log.count(f"SUM 3.0 on {'cpu' if machine.cpu else 'cuda'}") == 2


def test_one_server_on_two_ranks(machine):
    flags = ("-tp", "2", "-pp", "1", NO_CUSTOM_ALL_REDUCE, *machine.share)
    asked = ("--model", "moe", *one_gpu(machine), *ON_LOOPBACK, "--", *flags)
    with machine.job(*asked, nodes=2) as job:
        assert job.answers("moe") == chat.KNOWN_ANSWERS


def test_a_qwen3_mixture_of_experts_with_tensor_parallel_4(machine):
    options, flags = ["--gpus", "4"], machine.share
    if machine.cpu:
        options, flags = [], ["--tensor-parallel-size", "4"]
    elif len(subprocess.check_output(["nvidia-smi", "-L"]).splitlines()) < 4:
        if vllm_version(machine) > (0, 10):
            pytest.skip("this vLLM wants four GPUs for four ranks on one node")
        (machine.folder / "one_gpu.py").write_text(ON_ONE_GPU)
        options += [*ON_LOOPBACK, "--env", f"PYTHONPATH={machine.folder}"]
        flags += ["--worker-cls", "one_gpu.Worker", "--distributed-executor-backend", "mp"]
        flags += [NO_CUSTOM_ALL_REDUCE]
    with machine.job("--model", "moe", *options, "--", *flags) as job:
        assert job.answers("moe") == chat.KNOWN_ANSWERS
    assert "'tensor_parallel_size': 4" in job.log
