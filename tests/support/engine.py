"""The real vLLM of a shipped image, on the CPU. Every test in tests/engine/ is marked `engine`.

`nox -s engine-cu128` builds the image, and names it here: VLLM_IMAGES_TEST_SANDBOX is its unpacked
SIF, and VLLM_IMAGES_TEST_TARGET its OCI layout, which Docker has loaded.
"""

import json
import os
from pathlib import Path

import pytest

from support.stand_in import need

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "engine":
            item.add_marker(pytest.mark.engine)


def _named(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


@pytest.fixture(scope="session")
def sandbox():
    """A TARGET for Apptainer, which must be run with the `user` fixture's `env`."""
    need("apptainer")
    return _named("VLLM_IMAGES_TEST_SANDBOX")


@pytest.fixture(scope="session")
def layout():
    """A TARGET for Docker."""
    return _named("VLLM_IMAGES_TEST_TARGET")


@pytest.fixture(scope="session")
def vllm_version(sandbox):
    labels = json.loads((sandbox / ".singularity.d/labels.json").read_bytes())
    return tuple(map(int, labels["vllm-images.vllm"].split(".")[:3]))


@pytest.fixture(scope="session")
def chat_model():
    """The folder of a small public model, which an ordinary user can read."""
    from huggingface_hub import snapshot_download

    own = f"/var/tmp/vllm-images-test-models-{os.getuid()}"  # a cluster's nodes have many users
    folder = Path(os.environ.get("VLLM_IMAGES_TEST_MODELS", own))
    wanted = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download(CHAT_MODEL, local_dir=folder / "chat", allow_patterns=wanted))
