"""Sources that need a CUDA compiler, long builds, and extensions built for another stack."""

import pytest

from support.binaries import library, needs_gcc
from support.sources import make_source
from vllm_images.errors import FaultFound
from vllm_images.hardware.facts import Facts
from vllm_images.hardware.judge import judge
from vllm_images.stacks.source import sandbox
from vllm_images.stacks.source.cuda import needs_cuda_compiler

CALL = "modules.append(cpp_extension.CUDAExtension('k', ['k.cu']))"
OPT_OUT = f"SKIP = os.getenv('NO_KERNELS') == '1'\nif not SKIP:\n    {CALL}"
SYMBOL = "_ZN3c104Half3oldEv"


@pytest.mark.parametrize(
    ("setup", "variables", "is_needed"),
    [
        (CALL, [], True),
        (f"if __name__ == '__main__':\n    {CALL}", ["MAX_JOBS"], True),
        (OPT_OUT, [], True),
        (OPT_OUT, ["NO_KERNELS"], False),
        (CALL, ["CUDA_HOME"], False),
        (f"if os.getenv('WITH_KERNELS'):\n    {CALL}", [], False),
        (f"if CUDA_HOME is not None:\n    {CALL}", [], False),
        (
            f"CPU = os.getenv('A') or not torch.cuda.is_available()\nif not CPU:\n    {CALL}",
            [],
            False,
        ),
        (f"try:\n    {CALL}\nexcept OSError:\n    pass", [], False),
        ("modules = [CUDAExtension('k', [])] if wanted else []", [], False),
        ("print 'Python 2'", [], False),
    ],
)
def test_only_a_source_that_surely_compiles_cuda_is_said_to(tmp_path, setup, variables, is_needed):
    (tmp_path / "setup.py").write_text(setup)
    assert needs_cuda_compiler(tmp_path, "setuptools.build_meta", variables) is is_needed


def test_a_cmake_project_names_its_languages(tmp_path):
    for languages, is_needed in (("CXX CUDA", True), ("CXX", False)):
        (tmp_path / "CMakeLists.txt").write_text(f"project(k LANGUAGES {languages})")
        assert needs_cuda_compiler(tmp_path, "scikit_build_core.build", []) is is_needed


def test_a_missing_compiler_is_found_before_any_download(index, locked, tmp_path, workspace):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/setup.py").write_text(f"import torch\n{OPT_OUT}")
    with pytest.raises(FaultFound, match="has CUDA code to compile") as caught:
        locked(extends="cu128", packages=["./kernels"])
    assert "cu130" in caught.value.fix
    assert (index.requests, "Building" in workspace.progress.text) == ([], False)


def test_a_long_build_says_how_far_it_is(locked, tmp_path, workspace, monkeypatch):
    monkeypatch.setattr(sandbox, "_SECONDS_BETWEEN_NOTES", 0.05)
    prelude = "import sys, time; print('[3/73] nvcc a.cu'); time.sleep(0.5 * ('wheel' in sys.argv))"
    make_source(tmp_path / "slow", "slow", prelude=prelude)
    locked(packages=["./slow"])
    assert "slow: building for 0:00:0" in workspace.progress.text
    assert "It is at 3/73." in workspace.progress.text


def test_a_compilers_error_is_shown_and_blamed_among_warnings(locked, tmp_path):
    log = (
        "No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'",
        "urlopen error [Errno -3] Temporary failure in name resolution",
        "/build/source/k.cu(7): error: no such member",
    )
    prelude = f"print(*{log}, *['k.h:1:2: warning: old'] * 5000, sep=chr(10)); print(*{log[:2]})"
    make_source(tmp_path / "broken", "broken", prelude=f"{prelude}; raise SystemExit(1)")
    with pytest.raises(FaultFound, match=r"compiler said:\n.*k.cu\(7\): error") as caught:
        locked(packages=["./broken"])
    assert caught.value.fix.startswith("Correct the package")


@pytest.mark.parametrize(("asked", "expected"), [("", "13.0.88"), ("==13.4.1", "13.4.1")])
def test_nvcc_is_of_the_runtimes_release_unless_the_spec_pins_it(index, locked, asked, expected):
    index.add("nvidia-cuda-runtime", "13.0.96")
    for version in ("13.0.88", "13.4.1"):
        index.add("nvidia-nvvm", version)
        index.add("nvidia-cuda-nvcc", version, requires=["nvidia-nvvm"])
    lock = locked(packages=["nvidia-cuda-runtime", f"nvidia-cuda-nvcc{asked}"])
    assert (lock.version("nvidia-cuda-nvcc"), lock.version("nvidia-nvvm")) == (expected, expected)


@pytest.fixture
def stack(index, locked):
    torch = {"torch/lib/libc10.so": library(defines=["_ZN3c104Half3newEv"])}
    index.add("torch", "2.8.0", {**torch, "torch/version.py": "cuda = '12.8'\n"})
    index.add("vllm", "0.10.2", requires=["torch"])
    locked("base", vllm="0.10.2")


@needs_gcc
@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ({"needs": ["libc10.so"], "requires": [SYMBOL]}, "torch-abi-mismatch"),
        ({"requires": [SYMBOL]}, "torch-abi-mismatch"),
        ({"needs": ["libcudart.so.13"]}, "cuda-runtime-mismatch"),
    ],
)
def test_an_extension_for_another_stack_is_refused_if_named_and_else_a_warning(
    index, locked, stack, links, cause
):
    index.add("kernels", files={"kernels/_C.abi3.so": library(**links)})
    index.add("trainer", requires=["kernels"])
    with pytest.raises(FaultFound, match=f"{cause}: kernels/_C"):
        locked(extends="base.toml", packages=["kernels"])
    facts = Facts.from_json(locked(extends="base.toml", packages=["trainer"]).facts)
    assert [(one.cause, one.severity) for one in judge(facts)] == [(cause, "warning")]


@pytest.mark.parametrize(("built_for", "count"), [("2.7", 1), ("2.8", 0)])
def test_a_version_that_names_another_torch_gets_a_warning(built_for, count):
    packages = {"torch": "2.8.0+cu128", "flash-attn": f"2.8.3+cu12torch{built_for}cxx11abitrue"}
    assert [one.cause for one in judge(Facts(packages))] == ["torch-abi-mismatch"] * count
