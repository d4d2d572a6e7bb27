"""The CPU plugin, in an image that is started directly."""

import json
import shutil
from pathlib import Path

import pytest

from support import chat
from support.image_commands import MODELS, Image
from support.stand_in import MODEL
from vllm_images.serving.engines.ports import free_port

PLATFORM = """
from importlib import metadata
from vllm import platforms
found = [one.name for one in metadata.entry_points(group="vllm.platform_plugins")]
print("FOUND", found, platforms.resolve_current_platform_cls_qualname())
platforms.builtin_platform_plugins["cuda"] = lambda: "a-gpu"
print("FOUND", platforms.resolve_current_platform_cls_qualname())
"""
# As people write it for a GPU: with no `__main__` guard, and after torch has started its threads.
SCRIPT = f"""
import json, torch, vllm
torch.set_num_threads(2)
torch.rand(1 << 20).exp()
llm = vllm.LLM("{MODELS}/moe", tensor_parallel_size=2, dtype="bfloat16", gpu_memory_utilization=0.9)
known = json.load(open("{MODELS}/answers.json"))
def ask(questions, **options):
    results = llm.chat(questions, vllm.SamplingParams(max_tokens=48, **options))
    return [result.outputs[0].text for result in results]
lottery = [known["lottery"]["messages"]]
print("FOUND", json.dumps([
    ask([one["messages"] for one in known["dialogues"]], temperature=0),
    sorted(set(ask(lottery * 128, top_k=2))),
    [ask(lottery * 4, seed=seed) for seed in range(8)],
]))
"""


@pytest.fixture
def image(user, sandbox):
    return Image(user, sandbox)


def found(done):
    lines = [line[6:] for line in done.stdout.splitlines() if line.startswith("FOUND ")]
    assert lines, done.stdout[-3000:] + done.stderr[-3000:]
    return lines


def test_without_the_variable_vllm_chooses_its_platform_as_if_there_were_no_plugin(image):
    assert found(image.run("python", "-c", PLATFORM, VLLM_IMAGES_CPU=None)) == [
        "[] vllm.platforms.interface.UnspecifiedPlatform",
        "a-gpu",
    ]


@pytest.mark.slow
def test_the_variable_wins_over_a_gpu_and_over_a_list_of_other_plugins(image):
    chosen = found(image.run("python", "-c", PLATFORM, VLLM_PLUGINS="lora_filesystem_resolver"))
    assert chosen[1] == "vllm_images_cpu.platform.TorchCpuPlatform"


@pytest.mark.parametrize("verb", ["run", "exec"])
def test_a_server_with_no_gpu_is_refused_before_vllm_is_imported(image, verb):
    done = image.run("vllm", "serve", f"{MODELS}/dense", verb=verb, VLLM_IMAGES_CPU=None)
    assert (done.returncode, done.stdout) == (1, "")
    for words in ("error: no-gpu-visible", "--cpu", "VLLM_IMAGES_CPU=1"):
        assert words in done.stderr


@pytest.mark.slow
def test_help_needs_no_gpu(image):
    done = image.run("vllm", "serve", "--help", verb="run", VLLM_IMAGES_CPU=None)
    assert (done.returncode, "usage: vllm serve" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
def test_a_script_for_two_gpus_runs_unchanged(image, user):
    (script := user.folder() / "script.py").write_text(SCRIPT)
    answers, drawn, seeded = json.loads(found(image.run("python", script))[0])
    assert (answers, drawn) == (chat.KNOWN_ANSWERS, ["A", "B"])
    assert all(len(set(four)) == 1 for four in seeded)
    assert len({four[0] for four in seeded}) > 1


@pytest.mark.slow
def test_each_kind_of_model_computes_what_transformers_does(image, user, vllm_version):
    cases = ["lora", "embedding", "image", "window-and-soft-cap", "alibi", "latent-attention"]
    cases += ["sinks"] * (vllm_version >= (0, 19))  # before that, gpt-oss is bfloat16 or nothing
    program = shutil.copy(Path(__file__).with_name("cpu_reference.py"), folder := user.folder())
    done = image.run("python", program, folder, *cases)
    results = [line.split() for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    # vLLM's BLOOM has the exact GELU, and transformers an approximation.
    close = [case for _, case, distance, *_ in results if float(distance) < 1e-3]
    assert close == cases, f"{results}\n{done.stderr[-3000:]}"


@pytest.mark.slow
def test_two_replicas(image):
    with image.serving(f"{MODELS}/dense", "-dp", 2) as server:
        assert chat.answers(chat.client(server.url, "unused"), "model") == chat.KNOWN_ANSWERS


@pytest.mark.slow
def test_a_pipeline_of_two_stages(image, vllm_version):
    model, flags = f"{MODELS}/moe", ["-pp", 2]
    if vllm_version < (0, 11):  # it spans nodes only with Ray, which the tests of jobs cover
        with image.serving(model, *flags) as server:
            assert chat.answers(chat.client(server.url, "unused"), "model") == chat.KNOWN_ANSWERS
        return
    flags += ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (
        image.started("vllm", "serve", model, *flags, "--node-rank", 1, "--headless"),
        image.serving(model, *flags) as server,
    ):
        assert chat.answers(chat.client(server.url, "unused"), "model") == chat.KNOWN_ANSWERS


@pytest.mark.slow
def test_what_cannot_run_is_refused_with_the_reason(image, user):
    model = shutil.copytree(MODEL, user.folder() / "awq")
    config = json.loads((model / "config.json").read_bytes())
    stored = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    (model / "config.json").write_text(json.dumps({**config, "quantization_config": stored}))
    program = f"""
from vllm import EngineArgs
for model, replicas in (("{model}", 1), ("{MODELS}/moe", 2)):
    try:
        EngineArgs(model, data_parallel_size=replicas).create_engine_config()
    except ValueError as error:
        print("FOUND", error)
"""
    quantized, shared = found(image.run("python", "-c", program))
    assert "cannot run on the CPU: it is quantized (awq)" in quantized
    assert "cannot run on the CPU: its replicas would share their experts" in shared
