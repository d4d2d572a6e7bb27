"""What the image leaves out of vLLM's cache keys."""

import os
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.stand_in import MODEL, TOP

SCRIPT = """
import os, shutil, sys, tempfile
from vllm.config import ModelConfig
top = tempfile.mkdtemp()
for name, source in {"a": "dense", "b": "dense", "c": "moe"}.items():
    path = shutil.copytree(f"/opt/vllm-images/models/{source}", f"{top}/{name}")
    config = ModelConfig(path)
    print("KEY", (getattr(config, "compile_factors", None) or config.compute_hash)())
shutil.rmtree(top)
"""


def steady(module):
    runpy.run_path(TOP / "site/vllm_images_keys.py")["steady"](module)
    return module


@pytest.mark.parametrize("method", ["compute_hash", "compile_factors"])
def test_a_model_has_one_key_wherever_it_lies(tmp_path, monkeypatch, method):
    kind = type("ModelConfig", (SimpleNamespace,), {method: lambda self: str(vars(self))})
    steady(SimpleNamespace(__name__="vllm.config", ModelConfig=kind))

    def key(model, revision=None, **others):
        config = kind(model=str(model), revision=revision, **others)
        found = getattr(config, method)()
        assert config.model == str(model)  # which vLLM goes on to load
        return found

    copy, other = (shutil.copytree(MODEL, tmp_path / name) for name in "ab")
    os.truncate(other / "model.safetensors", 1 << 17)
    assert key(MODEL) == key(copy)
    assert len({key(MODEL), key(other), key(MODEL, dtype="half"), key("s3://b/c")}) == 4

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = shutil.copytree(MODEL, tmp_path / "models--a--b/snapshots" / ("1" * 40))
    (refs := tmp_path / "models--a--b/refs").mkdir()
    (refs / "main").write_text(snapshot.name)
    assert key("a/b") == key("a/b", "main") == key(snapshot) != key("a/b", "2" * 40)


def key_of(model):
    kind = type("ModelConfig", (SimpleNamespace,), {"compute_hash": lambda self: self.model})
    steady(SimpleNamespace(__name__="vllm.config", ModelConfig=kind))
    return kind(model=str(model), revision=None).compute_hash()


def overwrite(file, offset, content):
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(content)


@pytest.mark.parametrize(
    "name", ["config.json", "model.py", "code/layers.py", "a/b/model.safetensors", "model.bin"]
)
def test_a_change_far_into_a_file_or_in_a_subfolder_changes_the_key(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (file.parent / "up").symlink_to(tmp_path)
    file.write_bytes((200_000).to_bytes(8, "little"))
    os.truncate(file, 5 << 20)
    os.utime(file, (1, 1))
    before = key_of(tmp_path)
    assert before != str(tmp_path)
    overwrite(file, 150_000, b"x")
    assert key_of(tmp_path) != before


def test_the_values_of_large_weights_are_not_read(tmp_path):
    os.truncate(file := shutil.copy(MODEL / "model.safetensors", tmp_path), 1 << 40)
    before = key_of(tmp_path)
    overwrite(Path(file), 1 << 30, b"x")
    assert key_of(tmp_path) == before


@pytest.mark.parametrize("model", [MODEL, "s3://b/c"])
def test_the_choice_of_flashinfer_is_part_of_the_key(monkeypatch, model):
    keys = {key_of(model)}
    for value in "01":
        monkeypatch.setenv("VLLM_IMAGES_FLASHINFER", value)
        keys.add(key_of(model))
    assert len(keys) == 3


def test_homes_addresses_and_the_api_key_are_no_factors():
    kept = {"VLLM_USE_DEEP_GEMM": 1, "VLLM_PP_LAYER_PARTITION": "2,2"}
    others = ("VLLM_CONFIG_ROOT", "VLLM_API_KEY", "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_LOOPBACK_IP")
    envs = SimpleNamespace(
        __name__="vllm.envs", compile_factors=(kept | dict.fromkeys(others)).copy
    )
    assert steady(envs).compile_factors() == kept


@pytest.mark.engine
@pytest.mark.slow
def test_in_the_real_vllm(user, sandbox):
    done = user.apptainer("exec", sandbox, "python", "-c", SCRIPT)
    keys = [line for line in done.stdout.splitlines() if line.startswith("KEY")]
    assert len(keys) == 3, done.stderr
    assert keys[0] == keys[1] != keys[2]
