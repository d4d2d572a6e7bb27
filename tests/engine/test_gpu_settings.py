"""What the image makes of vLLM's configuration for a GPU, which is only pretended here."""

import json
import shutil

import pytest

from support.cli import run_cli
from vllm_images.node import check_launch
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.quick import without_compilation

SCRIPT = """
import json, os, sys, types, check_launch
check_launch.pretend({"name": "H100", "capability": 90, "memory": 80 << 30, "count": 2})
import torch, vllm_images_worker
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext

registry._run_in_subprocess = lambda inspect: inspect()

def settings(**asked):
    arguments = EngineArgs("/opt/vllm-images/models/moe", **asked)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    graphs = config.compilation_config
    if hasattr(graphs, "prefill_cudagraph_capture_token_sizes"):
        config._set_cudagraph_sizes()  # as a worker does again
    return {
        "mode": int(getattr(graphs, "mode", None) or getattr(graphs, "level", None) or 0),
        "graphs": graphs.cudagraph_mode.name,
        "fused": getattr(graphs.pass_config, "fuse_allreduce_rms", False),
        "prompts": getattr(graphs, "prefill_cudagraph_capture_token_sizes", None),
        "decoding": getattr(graphs, "decode_cudagraph_capture_request_sizes", None),
    }

def compilers():
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import async_compile, config, graph
    os.sched_getaffinity = lambda _: range(3)
    one = types.SimpleNamespace(world_size=1, data_parallel_size=1)
    pools = []
    with vllm_images_worker._compiling_on_spare_cores(types.SimpleNamespace(parallel_config=one)):
        pools.append(len(async_compile._pool_set))
        for sign in (InstructionTranslator, graph.GraphLowering):
            try:
                sign()
            except TypeError:  # it lacks its arguments, but has been seen
                pass
        pools.append(len(async_compile._pool_set))
    return {"pools": pools, "threads": config.compile_threads}

quick, env = json.loads(sys.argv[1])
found = {"usual": settings(tensor_parallel_size=2), "few": settings(max_num_seqs=100)}
found["compilers"] = compilers()
os.environ.update(env)
print("FOUND", json.dumps({**found, "quick": settings(compilation_config=quick)}))
"""


@pytest.fixture(scope="module")
def found(sandbox, user, vllm_version):
    folder = user.folder()
    shutil.copy(check_launch.__file__, folder)
    arguments, variables = without_compilation(Arguments(), ".".join(map(str, vllm_version)))
    quick = json.dumps([arguments.mapping("--compilation-config"), variables])
    env = {**user.env, "VLLM_IMAGES_CACHE": str(user.folder("store/compile").parent)}
    command = (sandbox, "--engine", "apptainer", "--", "python", "-c", SCRIPT, quick)
    done = run_cli("run", *command, env=env, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.rpartition("FOUND ")[2].splitlines()[0])


def test_a_model_on_two_gpus_does_not_wait_for_nvcc(found):
    assert found["usual"]["fused"] is False


def test_quick_has_graphs_and_no_compilation(found):
    assert (found["usual"]["mode"], found["quick"]["mode"]) == (3, 0)
    assert found["quick"]["graphs"].startswith("FULL")


def test_only_steps_with_prompts_get_fewer_graphs(found, vllm_version):
    if vllm_version < (0, 36):
        assert found["usual"]["prompts"] is None
        return
    assert (len(found["usual"]["prompts"]), len(found["usual"]["decoding"])) == (24, 51)
    assert found["few"]["prompts"][-3:] == [160, 192, 200]


def test_inductors_processes_start_only_for_a_compilation(found):
    assert found["compilers"] == {"pools": [0, 1], "threads": 1}
