"""When `job` asks vLLM, and what it does with the answer. tests/engine has the real vLLM."""

import json
import os

import pytest

from support import model_configs as known
from support.stand_in import unpacked_image, write_program
from vllm_images.api.cluster import job
from vllm_images.errors import FaultFound
from vllm_images.node import check_launch
from vllm_images.node.check_launch import MARK
from vllm_images.serving.engines import detect


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """An `apptainer` that prints the file `says`, and adds a line to `calls` each time."""
    body = f'[ "$1" = exec ] || exit 0\necho >>{tmp_path}/calls\ncat {tmp_path}/says'
    write_program(tmp_path / "bin", "apptainer", body)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(detect, "status", detect.status.__wrapped__)
    (tmp_path / "calls").touch()
    return lambda text: (tmp_path / "says").write_text(text)


@pytest.fixture
def write_job(workspace, tmp_path):
    """Gives how often the engine has been run."""
    image = str(unpacked_image(tmp_path / "image"))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").touch()
    model = known.model_folder(tmp_path / "model", known.LLAMA_8B)

    def write_job(*words, target=image, **more):
        job(target, workspace, words=words, model=model, scheduler="pbs", **more)
        return len((tmp_path / "calls").read_text())

    return write_job


def test_a_verdict_is_kept_until_something_that_it_rests_on_changes(engine, write_job, tmp_path):
    engine(f"INFO loading\n(APIServer pid=1) {MARK}{json.dumps(['accepted', ''])}\nbye\n")
    assert write_job(dry_run=True) == write_job(check=False) == write_job("true") == 0
    assert write_job() == write_job(time="2h") == 1
    assert write_job("--seed", "1") == 2
    assert write_job(gpu="H100") == 3
    assert write_job(env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) == 4
    known.model_folder(tmp_path / "model", known.QWEN2_7B)
    assert write_job() == write_job() == 5


def test_a_refusal_is_in_vllms_words_with_a_fix(engine, write_job):
    engine(MARK + json.dumps(["refused", "error: unrecognized arguments: --absent"]))
    with pytest.raises(FaultFound, match=r"^bad-option: vLLM 0\.19\.1 refuses.*--absent") as error:
        write_job("--absent")
    assert "--no-check" in error.value.fix


@pytest.mark.parametrize(
    "says", ["", "FATAL: no user namespaces", MARK + "[", MARK + '["not-run", "No CUDA"]']
)
def test_a_check_that_breaks_refuses_nothing_and_is_not_kept(engine, write_job, notes, says):
    engine(says)
    assert (write_job(), write_job()) == (1, 2)
    assert "vLLM itself did not check the launch" in notes[-1]


def test_an_engines_last_words_are_given_without_their_colours(engine, write_job, notes):
    engine("\x1b[91mERROR: No user namespaces\n\x1b[0m")
    write_job()
    assert notes[-1].endswith("it broke here (ERROR: No user namespaces).")


def test_it_is_said_where_no_engine_runs(engine, write_job, notes, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert write_job() == 0
    assert "did not check the launch: apptainer does not run here" in notes[-1]


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("raise ValueError('max_loras must be at least 1')", "refused"),
        ("assert False, 'tp must divide the heads'", "refused"),
        ("raise ValueError('This needs capability 10.0')", "not-run"),  # the GPU is only assumed
        ("raise ValueError('No usable back end') from ImportError('libfoo.so')", "not-run"),
        ("raise RuntimeError('Found no NVIDIA driver on your system')", "not-run"),
        ("open('/no/such/file')", "not-run"),
        ("None.attribute", "not-run"),
        ("int('an accident')", "not-run"),
    ],
)
def test_only_an_error_that_vllm_means_is_a_refusal(monkeypatch, code, outcome):
    monkeypatch.setattr(check_launch, "_start", lambda _: exec(code, {"__name__": "vllm.config"}))
    assert check_launch.check([], {"known": False})[0] == outcome
