import json
import shutil
import subprocess
from dataclasses import replace
from datetime import date

import pytest

from support.index import IndexServer
from support.locks import write_spec
from vllm_images import resolve
from vllm_images.api.locks import check, lock
from vllm_images.core.progress import Progress
from vllm_images.core.store import Store
from vllm_images.errors import BadInput, FaultFound, MachineLacks
from vllm_images.stacks.audit.gather import gather_wheels
from vllm_images.stacks.locked_files import fetching
from vllm_images.stacks.lockfile import shipped_locks


@pytest.fixture
def locked(tmp_path, workspace):
    """Writes a spec with these keys, and gives its lock."""
    return lambda **keys: lock(str(write_spec(tmp_path, **keys)), workspace).lock


def library(tmp_path, needs=None):
    """The bytes of a shared library that links to one called `needs`."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    (tmp_path / "a.c").write_text('int puts(const char *); int f(void) { return puts("a"); }')
    build = ["gcc", "-shared", "-fPIC", "a.c", "-o"]
    if needs:
        subprocess.run([*build, "other.so", f"-Wl,-soname,{needs}"], cwd=tmp_path, check=True)
    linked = ["-Wl,--no-as-needed", "other.so"] if needs else []
    subprocess.run([*build, "a.so", *linked], cwd=tmp_path, check=True)
    return (tmp_path / "a.so").read_bytes()


def test_the_shipped_locks_are_current_and_share_their_base():
    locks = {name: check(name).lock for name in ("cu128", "cu129", "cu130")}
    assert [(one.version("vllm"), one.version("torch")) for one in locks.values()] == [
        ("0.10.2", "2.8.0"),
        ("0.19.1", "2.10.0"),
        ("0.36.0", "2.14.0"),
    ]
    assert len({one.debs for one in locks.values()}) == 1
    assert all(one.facts["libraries"] and b"://" not in one.to_bytes() for one in locks.values())


def test_a_small_spec_needs_no_apt_and_follows_the_images_python(index, locked, monkeypatch):
    monkeypatch.setenv("PATH", "")
    index.add("app", requires=["lib; python_version == '3.13'", "old; python_version < '3.13'"])
    index.add("lib", uploaded="2025-03-04")
    made = locked(packages=["app"], env={"A": "b"})
    assert made.versions == {"app": "1.0", "lib": "1.0"}
    assert (made.cutoff, made.env) == ("2025-03-04", {"A": "b"})
    assert made.debs == shipped_locks()["cu128"].debs


def test_stray_settings_change_no_byte(index, locked, tmp_path, monkeypatch):
    index.add("app", "0.9")
    index.add("app", "1.0")
    first = locked(packages=["app"]).to_bytes()
    (tmp_path / "tiny.lock.json").unlink()
    with IndexServer(tmp_path / "other") as other:
        other.add("app", "9.0")
        for name in ("PIP_FIND_LINKS", "UV_FIND_LINKS"):
            monkeypatch.setenv(name, f"{other.folder} {tmp_path}/missing")
        for name in ("PIP_EXTRA_INDEX_URL", "UV_INDEX"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("UV_RESOLUTION", "lowest")
        (tmp_path / "uv.toml").write_text('resolution = "lowest"')
        assert locked(packages=["app"]).to_bytes() == first


def test_pins_hold_until_an_upgrade(index, locked, tmp_path, workspace):
    index.add("app")
    index.add("lib")
    first = locked(packages=["app"])
    index.add("app", "2.0", uploaded="2025-06-01")
    assert locked(packages=["app"]) == first
    assert locked(packages=["app", "lib"]).versions == {"app": "1.0", "lib": "1.0"}
    assert lock(str(tmp_path / "tiny.toml"), workspace, upgrade=True).lock.version("app") == "2.0"
    assert not lock(str(tmp_path / "tiny.toml"), workspace).changed


def test_an_upgrade_moves_the_cutoff_in_the_spec_and_nothing_else(index, tmp_path, workspace):
    for version, day in (("1.0", "2025-01-01"), ("2.0", "2025-01-02"), ("3.0", "2025-01-03")):
        index.add("app", version, uploaded=day)
    spec = tmp_path / "a.toml"
    spec.write_bytes(b'packages = ["app"]\r\ncutoff = 2025-01-01  # why\r\n')
    assert lock(str(spec), workspace).lock.version("app") == "1.0"
    assert lock(str(spec), workspace, True, date(2025, 1, 2)).lock.version("app") == "2.0"
    assert spec.read_bytes() == b'packages = ["app"]\r\ncutoff = 2025-01-02  # why\r\n'
    with pytest.raises(FaultFound):
        lock(str(spec), workspace, True, date(2020, 1, 1))
    assert check(str(spec)).lock.cutoff == "2025-01-02"


@pytest.mark.parametrize("keys", [{"vllm": "0.11.0"}, {"packages": ["vllm<0.12"]}])
def test_a_vllm_version_alone_gets_the_stack_of_its_time(index, locked, tmp_path, workspace, keys):
    index.add("vllm", "0.11.0", uploaded="2025-10-04", requires=["transformers>=4"])
    index.add("vllm", "0.12.0", uploaded="2025-12-03")
    for version, day in (("4.57.0", "2025-10-11"), ("4.57.1", "2025-10-12"), ("5.0", "2026-01-26")):
        index.add("transformers", version, uploaded=day)
    made = locked(**keys)
    assert (made.cutoff, made.version("transformers")) == ("2025-10-11", "4.57.0")
    # Not 5.0, which this vLLM admits and cannot use.
    upgraded = lock(str(tmp_path / "tiny.toml"), workspace, True, date(2026, 6, 1)).lock
    assert upgraded.version("transformers") == "4.57.1"
    assert locked(**keys) == upgraded


def test_a_stack_of_two_cuda_runtimes_does_not_lock(index, locked, tmp_path):
    index.add("vllm", "0.26.0", {"vllm/_C.abi3.so": library(tmp_path, "libcudart.so.13")})
    torch = {
        "torch/lib/libtorch_cuda.so": library(tmp_path, "libcudart.so.12"),
        "torch/version.py": "cuda = '12.8'\n",
    }
    index.add("torch", "2.8.0", torch)
    with pytest.raises(FaultFound, match="cuda-runtime-mismatch"):
        locked(vllm="0.26.0", torch="2.8.0")
    assert not (tmp_path / "tiny.lock.json").exists()


def test_the_choice_among_one_versions_files(index, locked, tmp_path):
    for tag in ("py3-none-any", "cp312-cp312-manylinux1_x86_64", "cp313-cp313-win_amd64"):
        index.add("app", tag=tag)
    best = index.add("app", tag="cp313-cp313-manylinux_2_28_x86_64")
    for build in (2, 10, 11, 12):
        shutil.copy(best, best.with_name(best.name.replace("1.0-", f"1.0-{build}-")))
    index.yanked.add(best.name.replace("1.0-", "1.0-11-"))
    index.uploaded[best.name.replace("1.0-", "1.0-12-")] = "2025-02-02"
    [wheel] = locked(packages=["app"], cutoff=date(2025, 2, 1)).wheels
    assert wheel.filename == "app-1.0-10-cp313-cp313-manylinux_2_28_x86_64.whl"
    assert locked(packages=["app"], cutoff=date(2025, 3, 1)).wheels == (wheel,)


def test_an_index_of_bare_links_and_a_folder_give_the_same_wheels(
    index, locked, tmp_path, workspace
):
    index.add("app")
    wheels = locked(packages=["app"]).wheels
    index.plain = True
    for number, url in enumerate((index.url, str(index.folder))):
        spec = write_spec(tmp_path, f"other{number}", packages=["app"])
        fresh = replace(workspace, store=Store(tmp_path / f"store{number}"), index_url=url)
        assert lock(str(spec), fresh).lock.wheels == wheels


def test_extends_keeps_the_parents_pins(index, locked, tmp_path, workspace):
    index.add("lib", "1.0")
    index.add("app", requires=["lib", "more; extra == 'x'"], metadata="Provides-Extra: x\n")
    parent = locked(name="parent", packages=["app"], env={"A": "1", "B": "1"})
    index.add("lib", "2.0")
    index.add("more")
    index.add("tool", "1.0", requires=["lib"], uploaded="2026-01-01")
    index.add("tool", "2.0", requires=["lib>=2"])
    child = locked(extends="parent.toml", packages=["tool", "app[x]"], env={"B": "2"})
    assert child.versions == {"app": "1.0", "lib": "1.0", "more": "1.0", "tool": "1.0"}
    assert (child.parent, child.env) == (parent, {"A": "1", "B": "2"})

    with pytest.raises(FaultFound) as conflict:
        locked(name="clash", extends="parent.toml", packages=["tool==2.0"])
    assert "lib>=2" in conflict.value.message
    assert "lib==1.0 (pinned by parent)" in conflict.value.message

    lock(str(tmp_path / "parent.toml"), workspace, upgrade=True)
    with pytest.raises(FaultFound, match="stale: the lock that it extends"):
        _ = resolve(str(tmp_path / "tiny.toml"), workspace).lock


def test_extending_a_real_target_downloads_only_the_addition(index, locked):
    added = index.add("tool")
    parent, child = shipped_locks()["cu128"], locked(extends="cu128", packages=["tool"])
    assert {wheel.filename for wheel in set(child.wheels) ^ set(parent.wheels)} == {added.name}
    assert (child.facts, child.debs) == (parent.facts, parent.debs)


@pytest.mark.parametrize("needs", [None, "libbelow.so"])
def test_an_extension_has_the_facts_of_reading_everything(index, locked, tmp_path, needs):
    index.add("below", files={"below/libbelow.so": library(tmp_path)})
    index.add("above", files={"above/a.so": library(tmp_path, needs)})
    locked(name="parent", packages=["below"])
    child = locked(extends="parent.toml", packages=["above"])
    files = {path.name: path for path in index.folder.iterdir()}
    assert child.facts == gather_wheels(files, "3.13").to_json()


def test_a_package_comes_from_its_own_index_and_no_other_does(index, locked, tmp_path):
    index.add("app", requires=["engine", "lib"])
    index.add("engine", "9.0")
    index.add("lib", "1.0")
    with IndexServer(tmp_path / "own", plain=True) as own:
        own.add("engine", "1.0+cu129")
        own.add("lib", "9.0")
        indexes = {"own": {"url": own.url, "packages": ["engine"]}}
        made = locked(packages=["app"], indexes=indexes, cutoff=date(2025, 6, 1))
    assert [(wheel.version, wheel.index) for wheel in made.wheels] == [
        ("1.0", None),
        ("1.0+cu129", "own"),
        ("1.0", None),
    ]


@pytest.mark.parametrize("where", ["url", "variables", "netrc"])
def test_a_login_is_used_and_written_nowhere(locked, tmp_path, workspace, monkeypatch, where):
    with IndexServer(tmp_path / "own", login=("me", "hunter@2")) as own:
        own.add("app")
        url = own.url.replace("//", "//me:hunter%402@") if where == "url" else own.url
        if where == "variables":
            monkeypatch.setenv("UV_INDEX_MY_OWN_USERNAME", "me")
            monkeypatch.setenv("UV_INDEX_MY_OWN_PASSWORD", "hunter@2")
        if where == "netrc":
            (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter@2\n")
            monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        locked(indexes={"my-own": {"url": url, "packages": ["app"]}})
        elsewhere = replace(workspace, store=Store(tmp_path / "elsewhere"))
        made = resolve(str(tmp_path / "tiny.toml"), elsewhere).lock
        with fetching(made, elsewhere, made.wheels) as fetcher:
            assert fetcher.get(made.wheels[0]).is_file()
    written = [tmp_path / "tiny.lock.json", *workspace.store.root.rglob("*")]
    assert not [path for path in written if path.is_file() and b"hunter" in path.read_bytes()]
    assert "127.0.0.1" not in made.to_bytes().decode()


def test_a_wrong_password(locked, tmp_path):
    with IndexServer(tmp_path / "own", login=("me", "right")) as own:
        url = own.url.replace("//", "//me:hunter2@")
        with pytest.raises(BadInput, match="refused the login") as caught:
            locked(indexes={"own": {"url": url, "packages": ["app"]}})
    assert "hunter2" not in caught.value.message


def test_offline_a_current_lock_stays_and_a_new_one_is_refused(index, locked, tmp_path, workspace):
    index.add("app")
    offline = replace(workspace, offline=True)
    with pytest.raises(MachineLacks, match="needs the index"):
        lock(str(write_spec(tmp_path, packages=["app"])), offline)
    locked(packages=["app"])
    assert not lock(str(tmp_path / "tiny.toml"), offline).changed


def test_locking_again_mends_an_edited_hash(index, locked, tmp_path):
    index.add("app")
    right = locked(packages=["app"])
    document = json.loads(right.to_bytes())
    document["wheels"][0]["sha256"] = "0" * 64
    (tmp_path / "tiny.lock.json").write_text(json.dumps(document))
    assert locked(packages=["app"]) == right


def test_an_index_without_dates_upgrades_and_explains_a_cutoff(index, locked, tmp_path, workspace):
    index.plain = True
    index.add("vllm", "0.11.0")
    assert locked(packages=["vllm"]).cutoff == ""
    index.add("vllm", "0.12.0")
    upgraded = lock(str(tmp_path / "tiny.toml"), workspace, upgrade=True).lock
    assert upgraded.version("vllm") == "0.12.0"
    assert locked(packages=["vllm"]) == upgraded
    with pytest.raises(FaultFound) as caught:
        locked(packages=["vllm"], cutoff=date(2025, 1, 1))
    assert "no upload dates" in caught.value.fix


def test_extending_a_spec_that_has_its_own_index(index, locked, tmp_path, workspace):
    index.add("plugin", requires=["engine"])
    with IndexServer(tmp_path / "own") as own:
        own.add("engine", "1.0+cu129")
        engine = {"url": own.url, "packages": ["engine"]}
        locked(name="parent", indexes={"own": engine})
        child = write_spec(tmp_path, extends="parent.toml", packages=["plugin"])
        cold = replace(workspace, store=Store(tmp_path / "cold"))
        assert lock(str(child), cold).lock.versions == {"engine": "1.0+cu129", "plugin": "1.0"}
        with pytest.raises(FaultFound, match="takes engine from the index other"):
            locked(extends="parent.toml", indexes={"other": engine})
        with pytest.raises(BadInput, match="a different index own"):
            locked(extends="parent.toml", indexes={"own": {**engine, "url": index.url}})


def test_a_lock_without_a_platform_is_current_and_gains_one_unread(
    index, locked, tmp_path, workspace
):
    index.add("app", files={"app/a.so": library(tmp_path)})
    new = locked(packages=["app"])
    document = json.loads(new.to_bytes())
    assert document.pop("platform")["architecture"] == "amd64"
    (tmp_path / "tiny.lock.json").write_text(json.dumps(document))
    assert check(str(tmp_path / "tiny.toml")).lock.platform == new.platform
    cold = replace(workspace, store=Store(tmp_path / "cold"))
    assert lock(str(tmp_path / "tiny.toml"), cold).lock == new
    assert not cold.store.has(new.wheels[0].sha256, new.wheels[0].size)


def test_an_upgrade_never_writes_over_an_edit_made_meanwhile(index, tmp_path, workspace):
    index.add("app")
    spec = write_spec(tmp_path, packages=["app"], cutoff=date(2025, 1, 1))
    edited = spec.read_text() + "# Added while lock ran\n"

    class Editor(Progress):
        def note(self, message):
            spec.write_text(edited)

    with pytest.raises(FaultFound, match="was edited meanwhile"):
        lock(spec, replace(workspace, progress=Editor()), upgrade=True)
    assert spec.read_text() == edited
