"""What the image makes of vLLM's configuration for a GPU, which is only pretended here."""

import json
import shutil

import pytest

from support.cli import run_cli
from vllm_images.node import check_launch
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.quick import without_compilation

SCRIPT = '''
import json, os, sys, types, check_launch
check_launch.pretend({"name": "H100", "capability": 90, "memory": 80 << 30, "count": 2})
import torch, vllm_images_worker
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext

registry._run_in_subprocess = lambda inspect: inspect()

def steps(config):
    """The graph and its size, for each number of tokens, with prompts and without."""
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
    dispatcher = CudagraphDispatcher(config)
    dispatcher.initialize_cudagraph_keys(config.compilation_config.cudagraph_mode)
    most = config.compilation_config.max_cudagraph_capture_size
    def sent(tokens, only_decodes):
        mode, batch = dispatcher.dispatch(tokens, only_decodes)
        return tokens, mode.name, batch.num_tokens
    requests = min(most, config.scheduler_config.max_num_seqs)
    return {
        "prompts": [sent(n + 1, False) for n in range(most)],
        "decoding": [sent(n + 1, True) for n in range(requests)],
        "graphs": {mode.name: len(keys) for mode, keys in dispatcher.cudagraph_keys.items()},
    }

def settings(**asked):
    arguments = EngineArgs("/opt/vllm-images/models/moe", **asked)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    graphs = config.compilation_config
    if hasattr(graphs, "prefill_cudagraph_capture_token_sizes"):
        config._set_cudagraph_sizes()  # as a worker does again
    return {
        "steps": steps(config) if sys.modules["vllm"].__version__.startswith("0.19.") else None,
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
found["own"] = settings(compilation_config={"cudagraph_capture_sizes": [8, 24, 40]})
found["compilers"] = compilers()
os.environ.update(env)
print("FOUND", json.dumps({**found, "quick": settings(compilation_config=quick)}))
'''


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


def test_every_step_keeps_a_graph_where_one_list_has_all_sizes(found, vllm_version):
    if vllm_version[:2] != (0, 19):
        assert found["usual"]["steps"] is None
        return
    usual, few, own = (found[name]["steps"] for name in ("usual", "few", "own"))
    assert usual["graphs"] == {"PIECEWISE": 24, "FULL": 51}
    assert own["graphs"] == {"PIECEWISE": 3, "FULL": 3}
    for steps in (usual, few):
        assert all(mode == "PIECEWISE" and 0 <= size - n < 32 for n, mode, size in steps["prompts"])
        assert all(mode != "NONE" and 0 <= size - n < 16 for n, mode, size in steps["decoding"])


def test_inductors_processes_start_only_for_a_compilation(found):
    assert found["compilers"] == {"pools": [0, 1], "threads": 1}
