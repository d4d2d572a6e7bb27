"""In torch 2.8, equal layers share what Inductor compiled. Later releases do that themselves."""

import json

from support.cli import run_cli

SCRIPT = """
import json, os, tempfile, torch
from torch._dynamo.utils import counters
from vllm.compilation.compiler_interface import InductorStandaloneAdaptor

def piece(layer, is_swapped):
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"{name}_of_layer_{layer}") for name in ("hidden", "weight")]
    graph.output((graph.call_function(torch.mm, tuple(inputs[:: -1 if is_swapped else 1])),))
    return torch.fx.GraphModule(torch.nn.Module(), graph)

torch.set_grad_enabled(False)
adaptor = InductorStandaloneAdaptor()
adaptor.initialize_cache(tempfile.mkdtemp())
compiled, loaded = [], []
for layer, (is_swapped, width) in enumerate([(False, 4), (False, 4), (True, 4), (False, 8)]):
    graph, inputs = piece(layer, is_swapped), [torch.randn(width, width) for _ in "ab"]
    fresh, handle = adaptor.compile(graph, inputs, {}, width, f"piece-{layer}")
    loaded.append(adaptor.load(handle, graph, inputs, layer, width))
    compiled.append(counters["aot_autograd"]["autograd_cache_miss"])
    for function in (fresh, loaded[-1]):
        torch.testing.assert_close(function(*inputs)[0], graph(*inputs)[0])
print("FOUND", json.dumps([compiled, [loaded.index(function) for function in loaded]]))
"""


def test_only_equal_pieces_are_compiled_and_loaded_once(tool, vllm_version):
    target, env, folder = tool
    is_needed = vllm_version[:2] == (0, 10)
    unused = "import sys, vllm.compilation.compiler_interface; print('FOUND', [*sys.modules])"
    command = ("--", "python", "-c", SCRIPT if is_needed else unused)
    done = run_cli("run", *target, *command, env=env, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    found = done.stdout.rpartition("FOUND ")[2]
    if is_needed:
        assert json.loads(found) == [[1, 1, 2, 3], [0, 0, 2, 3]]
    else:
        assert "vllm_images_pieces" not in found
