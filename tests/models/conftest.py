import pytest

from support.hub import hub  # noqa: F401
from support.model_configs import model_folder
from vllm_images.hpc.request import JobRequest
from vllm_images.hpc.script import render
from vllm_images.knowledge.host import Host
from vllm_images.pipeline import jobs, serving
from vllm_images.pipeline.workspace import Workspace
from vllm_images.store import Store


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A user's empty folder and store."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    return Workspace(Store(tmp_path / "store"))


@pytest.fixture
def launch(workspace, tmp_path, monkeypatch):
    """Plans `serve` or `job` for a configuration; gives the words of the command or the script."""
    monkeypatch.setattr("vllm_images.pipeline.containers.detect_host", Host)

    def launch(command, config, *flags, target="cu128", folder="model", **wishes):
        (path := tmp_path / folder).mkdir(exist_ok=True)
        (path / "model.safetensors").write_bytes(b"weights")
        model = model_folder(path, config)
        if command == "serve":
            request = serving.ServeRequest(model, flags, engine="apptainer", **wishes)
            server = serving.plan(target, request, workspace, dry_run=True)
            return f"{server.invocation.to_shell()} {server.example}"
        request = JobRequest(flags, model=model, scheduler="pbs", **{"dry_run": True, **wishes})
        return " ".join(render(jobs.plan(target, request, workspace)).replace("\\\n", "").split())

    return launch
