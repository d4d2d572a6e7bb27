"""`init` finds a stack, on an index with stand-ins for the releases of vLLM."""

import json
import shutil
import tomllib
import zipfile
from datetime import date

import pytest

import vllm_images
from support.cli import run_cli, run_json
from support.sources import add_archive, make_source
from support.wheels import make_wheel
from vllm_images.api.locks import check
from vllm_images.core.workspace import Workspace
from vllm_images.errors import FaultFound
from vllm_images.stacks.locked_files import fetch_unnoted
from vllm_images.stacks.lockfile import shipped_locks
from vllm_images.stacks.spec import read_spec

EXTRA = "Provides-Extra: vllm\n"


@pytest.fixture(autouse=True)
def releases(index):
    for version in ("0.10.2", "0.19.1", "0.24.0", shipped_locks()["cu130"].version("vllm")):
        index.add("vllm", version, requires=["engine<2"] * (version == "0.24.0"))
    index.add("engine")


@pytest.fixture
def init(tmp_path, workspace):
    return lambda *packages, **options: vllm_images.init(
        tmp_path / "mine.toml", workspace=workspace, packages=packages, **options
    )


def written(draft):
    return tomllib.loads(draft.path.read_text())


def test_the_newest_release_gets_the_first_target_that_its_vllm_extra_allows(index, init):
    index.add("trainer", "1.0")
    index.add("trainer", "2.0", requires=["vllm>=0.18; extra == 'vllm'"], metadata=EXTRA)
    index.add("trainer", "3.0.dev1")
    draft = init("Trainer")
    assert written(draft) == {"extends": "cu129", "packages": ["trainer[vllm]>=2.0"]}
    [rejected] = draft.rejected
    assert (rejected.stack, "vllm==0.10.2 (pinned by cu128)" in rejected.reason) == ("cu128", True)
    assert check(draft.path).lock.version("trainer") == draft.versions["trainer"] == "2.0"


@pytest.mark.parametrize(
    "only_312",
    [
        {"tag": "cp312-cp312-manylinux1_x86_64", "metadata": EXTRA},
        {"metadata": EXTRA + "Requires-Python: <3.13\n"},
    ],
)
def test_another_vllm_and_python_are_found_with_a_cutoff_that_shows_the_package(
    index, init, only_312
):
    needs = ["vllm==0.24.0; extra == 'vllm'"]
    index.add("trainer", "2.0", requires=needs, uploaded="2025-06-01", **only_312)
    index.add("engine", "1.5", uploaded="2025-07-01")
    draft = init("trainer")
    keys = {"vllm": "0.24.0", "python": "3.12", "cutoff": date(2025, 6, 8)}
    assert written(draft) == {**keys, "packages": ["trainer[vllm]>=2.0"]}
    assert (draft.extends, len(draft.rejected)) == (None, 4)
    assert check(draft.path).lock.versions == {"engine": "1.0", "trainer": "2.0", "vllm": "0.24.0"}


def test_an_older_release_is_taken_last_and_named_but_never_an_ancient_one(index, init, tmp_path):
    index.add("trainer", "0.1", uploaded="2020-01-01")
    index.add("trainer", "2.0", requires=["vllm>=0.18"])
    with pytest.raises(FaultFound, match=r"vllm>=0\.18 \(needed by trainer"):
        init("trainer", extends="cu128")
    assert not list(tmp_path.glob("mine*"))
    index.add("trainer", "1.0")
    draft = init("trainer", extends="cu128")
    assert written(draft)["packages"] == ["trainer>=1.0"]
    assert draft.notes[0].startswith("No stack fits the newest releases")


def test_a_spec_that_resolves_but_does_not_lock_is_not_kept(index, init, tmp_path):
    source = make_source(tmp_path / "sources/kernels-1.0", "kernels")
    (source / "PKG-INFO").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 1.0\n")
    add_archive(index, "kernels", prelude="raise SystemExit('a broken build')")
    with pytest.raises(FaultFound, match="a broken build"):
        init("kernels", extends="cu128")
    assert not list(tmp_path.glob("mine*"))
    assert init("kernels", extends="cu128", lock=False).versions["kernels"] == "1.0"


def test_where_no_stack_exists_the_clash_is_named_in_ten_lines(index, tmp_path):
    index.add("one", requires=["lib<2"])
    index.add("two", requires=["lib>=2"])
    for version in ("1.0", "2.0"):
        index.add("lib", version)
    done = run_cli("init", "--with", "one", "two", "--index-url", index.url, cwd=tmp_path)
    said = done.stderr[done.stderr.index("error: ") :]
    assert (done.returncode, len(said.splitlines()) <= 10) == (1, True)
    assert "lib<2 (needed by one" in said and "lib>=2 (needed by two" in said
    assert not list(tmp_path.glob("mine*"))


def test_a_project_with_only_a_setup_py_gets_a_target_that_fits_all_it_needs(index, init, tmp_path):
    setuptools = next(w for w in shipped_locks()["cu130"].wheels if w.name == "setuptools")
    [real] = fetch_unnoted(shipped_locks()["cu130"], Workspace(), [setuptools])
    shutil.copy(real, index.folder / setuptools.filename)
    index.add("lib", requires=["vllm>=0.30"])
    (project := tmp_path / "project").mkdir()
    (project / "needs.txt").write_text("lib")
    (project / "setup.py").write_text(
        "from setuptools import setup\n"
        "setup(name='old', version='1', install_requires=open('needs.txt').read().split())\n"
    )
    draft = init(source=project / "setup.py")
    assert written(draft) == {"extends": "cu130", "packages": [str(project)]}
    assert (draft.versions["old"], draft.lock) == ("1", None)


def test_a_project_keeps_its_own_vllm(init, tmp_path):
    (file := tmp_path / "r.txt").write_text("vllm==0.24.0")
    keys = {"vllm": "0.24.0", "requirements": "r.txt", "cutoff": date(2025, 1, 8)}
    assert written(init(source=file)) == keys


def test_init_writes_a_spec_and_never_over_one(tmp_path):
    assert run_json("init", cwd=tmp_path)["extends"] == "cu128"
    assert read_spec(tmp_path / "mine.toml").extends == "cu128"
    assert "exists" in run_json("init", cwd=tmp_path, exit_code=2)["error"]["message"]


def test_init_names_a_file_that_fits_and_the_pins_of_one_that_does_not(tmp_path, index):
    index.add("humanize", "4.0")
    here = ("--index-url", index.url)
    (tmp_path / "r.txt").write_text("vllm==0.19.1\nhumanize\n")
    run_json("init", "--from", "r.txt", "specs/a.toml", *here, cwd=tmp_path)
    written = tomllib.loads((tmp_path / "specs/a.toml").read_text())
    assert written == {"extends": "cu129", "requirements": "../r.txt"}

    frozen = "vllm==0.10.2\ntorch==2.5.1\nnvidia-cublas==13.0\nhumanize==4.0\nx @ file:///croot/x\n"
    (tmp_path / "r.txt").write_text(frozen)
    done = run_cli("init", "--from", "r.txt", *here, cwd=tmp_path)
    assert " ".join(done.stdout.split()).count("torch==2.5.1 cu128 has 2.8.0") == 1
    assert "x @ /croot/x is not on this machine" in done.stdout
    assert read_spec(tmp_path / "mine.toml").packages == ("humanize==4.0",)
    assert "nvidia-cublas==13.0 (cu128: none)" in (tmp_path / "mine.toml").read_text()


def test_init_takes_from_an_environment_what_nothing_else_needs(tmp_path):
    (tmp_path / "plugin").mkdir()
    editable = {"url": (tmp_path / "plugin").as_uri(), "dir_info": {"editable": True}}
    cloned = {"url": "https://me:pw@x.test/t", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    for wheel in (
        make_wheel(tmp_path, "app", requires=["lib", "torch"]),
        make_wheel(tmp_path, "lib"),
        make_wheel(tmp_path, "pip"),
        make_wheel(tmp_path, "torch", "2.1.0"),
        make_wheel(tmp_path, "plugin", files={"{info}/direct_url.json": json.dumps(editable)}),
        make_wheel(tmp_path, "tool", files={"{info}/direct_url.json": json.dumps(cloned)}),
    ):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path / "venv/lib/python3.10/site-packages")
    answer = run_json("init", "--from", "venv", "--extends", "CU129", "--offline", cwd=tmp_path)
    assert answer["notes"][-1].startswith("Whether it locks was not checked")
    assert answer["conflicts"] == [{"name": "torch", "asked": "torch==2.1.0", "pinned": "2.10.0"}]
    assert read_spec(tmp_path / "mine.toml").packages == (
        "app==1.0",
        f"plugin @ {tmp_path}/plugin",
        "tool @ git+https://x.test/t@abc",
    )
