"""Each kind of file in the store is damaged in each way, under each command that reads it.

A command must give the bytes that it gives from a sound store, or else a message and a fix.
Damage keeps a file's times. Each way and each reader comes up at least once for each kind.
VLLM_IMAGES_TEST_DAMAGE=SEED runs every way under every reader, and one under each other command.
"""

import hashlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import zipfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from support.published import make_report, make_tested_image
from support.registry import Registry
from support.small import DEBIAN, small_debian, write_project
from support.stand_in import MODEL, write_program
from vllm_images.cli.main import main
from vllm_images.core.checksum_files import ChecksumFile
from vllm_images.core.gc_roots import add_gc_root
from vllm_images.core.store import Store
from vllm_images.images.oci.layout import read_layout
from vllm_images.images.registry.client import Client
from vllm_images.images.registry.reference import parse_reference
from vllm_images.images.reports import save_report
from vllm_images.images.sbom import bill
from vllm_images.serving.engines import detect
from vllm_images.serving.engines.ports import free_port
from vllm_images.serving.jobs.job import writer_path

THOROUGH = os.environ.get("VLLM_IMAGES_TEST_DAMAGE")
WAYS = ("one bit", "cut", "emptied", "missing")

# `{spec}` was built here, `{ref}` was pulled, and of `{sif}` only the SIF was pulled.
COMMANDS = {
    "build": "build {spec} --output out",
    "rebuild": "build {spec} --output out",  # with the lower layers gone
    "context": "context {spec} out",
    "export": "export {spec} --format cyclonedx",
    "audit": "audit {spec} --rescan",
    "verify": "verify {built}",
    "sif": "sif {spec} --output out.sif",
    "convert": "sif {spec} --output out.sif --compression zstd",
    "load": "load {spec} --engine podman",
    "run": "run {spec} --engine apptainer -- true",
    "smoke": "smoke {spec} --engine apptainer",
    "serve": "serve {spec} --engine apptainer --model {model} --port {port} --no-check",
    "deploy": "deploy {spec} --format compose --model {model} --no-check",
    "squashfs": "sif {spec} --format squashfs --output out.sqsh",
    "job": "job {spec} --scheduler slurm --sif new.sif -- true",
    "publish": "publish {spec} {new} --sif",
    "pull": "pull {ref} --no-load",
    "load-ref": "load {ref} --engine podman",
    "sif-ref": "sif {ref} --output out.sif",
    "publish-ref": "publish {ref} {new}",
    "pull-sif": "pull {sif} --sif out.sif",
    "run-sif": "run {sif} --engine apptainer -- true",
    "pick": "pick",
    "cache": "cache",
    "check": "cache check",
    "prune": "cache prune",
}
BUILT = "build convert squashfs load publish job"
PULLED = "pull load-ref sif-ref publish-ref"
READERS = {
    "wheel": "rebuild context export audit publish verify",
    "deb": "rebuild context export publish",
    "bytecode": "rebuild",
    "bytecode record": "rebuild prune",
    "toolchain": "convert rebuild job",
    "layer": f"{BUILT} check",
    "layer record": "build prune",
    "config": f"{BUILT} cache smoke serve deploy",
    "manifest": "build load prune deploy",
    "index": "build cache prune",
    "layout marker": "build",
    "lock": "publish",
    "sif": "sif run smoke serve publish check",
    "sif seal": "sif run publish check",
    "output seal": "sif",
    "writer": "job",
    "report": "publish check",
    "inputs": "context prune",
    "partial download": "rebuild",
    "lock file": "convert",
    "hold": "prune",
    "host": "pick",
    "reference": f"{PULLED} prune",
    "pulled layer": PULLED,
    "pulled config": PULLED,
    "pulled manifest": PULLED,
    "pulled index": PULLED,
    "pulled lock": "pull publish-ref",
    "pulled sbom": "pull publish-ref",
    "pulled sbom seal": "publish-ref",
    "pulled document": "pull",
    "pulled sif": "pull-sif run-sif check",
    "pulled sif seal": "pull-sif run-sif",
}
# What cannot be made again, or no longer says what it was. All else must heal.
MAY_FAIL = {"report", "reference", "host", "pulled sif seal"}
MAY_BE_MISSED = {"pulled lock"}

_PODMAN = """
case $1 in
    image) exit 1 ;;
    load) cat >received && tar -tf received >/dev/null && mv received loaded.tar ;;
    info) echo 5.0 overlay ;;
esac
"""
_APPTAINER = """
for word; do [[ $word != *.sif ]] || cp "$word" ran.sif; done
[[ $* != *smoke* ]] || echo '{"steps": [{"name": "versions", "status": "passed", "detail": ""}]}'
"""


def command_line(*words):
    """In this process, for speed. What would print a traceback is raised."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "argv", ["vllm-images", *map(str, words)])
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr("vllm_images.images.registry.attachments._SETTLE", (0, 0))
        with pytest.raises(SystemExit) as ended:
            main()
    return ended.value.code, out.getvalue(), err.getvalue()


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class World:
    """A store with every kind of file in it, which `restore` puts back."""

    def __init__(self, top, host, spec, lock, sources):
        self.top, self.host, self.store = top, host, Store(top / "store")
        self.serial, self.expected = itertools.count(), {}
        self.lock, self.sources = lock, sources
        self.names = {"spec": spec, "built": f"{host}/built:small"}
        self.names |= {"model": MODEL, "port": free_port()}
        self.names |= {"ref": f"{host}/layers:tiny", "sif": f"{host}/sif:tiny"}

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_IMAGES_CACHE", str(top / "publisher"))
            for seed, repo in enumerate(["layers", "sif"]):
                image = make_tested_image(Store(), seed=seed)
                if repo == "sif":
                    self.sif_digest = image.digest
                extra = ["--sif", *self.sources] * (repo == "sif")
                self.must("publish", image.path, f"{host}/{repo}", *extra)
        self.built = read_layout(Path(self.must("build", spec, *self.sources)["layout"]))
        save_report(self.store, make_report(self.built.digest))
        self.must("publish", spec, f"{host}/built", "--sif", *self.sources)
        self.pulled = read_layout(Path(self.must("pull", self.names["ref"], "--no-load")["layout"]))
        for name in ("pull-sif", "sif", "job"):
            assert self.run(name)[0] == 0
        add_gc_root(self.store, self.built.digest, "a job")
        wheel = self.lock.wheels[0]
        self.store.partial(wheel.sha256).write_bytes(self.store.read(wheel.sha256)[:500])
        (self.store.folder("hosts") / "node.csv").write_text("H100, 580.65, 9.0, 81559 MiB\n")
        self.store = Store(self.store.root)  # ends the lease
        self.files = self._kinds()
        records, top_layer = self.store.root.glob("layers/*"), self.built.layers[-1].digest
        self.lower_records = [path for path in records if top_layer not in path.read_text()]
        shutil.rmtree(self.store.root / "leases")
        self._copy(self.store.root, top / "sound", tools=True)

    def must(self, *words):
        code, out, err = command_line(words[0], "--json", *words[1:])
        assert code == 0, out + err
        return json.loads(out)

    def _kinds(self):
        root, blob = self.store.root, self.store.blob
        built, pulled = self.built.digest[7:], self.pulled.digest[7:]

        def one(pattern, holding=""):
            files = (path for path in sorted(root.glob(pattern)) if not path.is_dir())
            return [next(path for path in files if holding.encode() in path.read_bytes())]

        def both(layout, part):
            return [layout.file(part), blob(part.digest)]

        bytecode = json.loads(one("bytecode/*")[0].read_bytes())["record"]["digest"]
        sif = one(f"refs/{self.sif_digest[7:]}/image.sif")
        lock = one(f"refs/{pulled}/lock.json")
        return {
            "wheel": [blob(self.lock.wheels[0].sha256)],
            "deb": [blob(deb.sha256) for deb in self.lock.debs if not deb.tool],
            "bytecode": [blob(bytecode)],
            "bytecode record": one("bytecode/*"),
            "toolchain": one("toolchains/*/usr/bin/mksquashfs"),
            "layer": both(self.built, self.built.layers[1]),
            "layer record": one("layers/*", self.built.layers[1].digest),
            "config": both(self.built, self.built.config),
            "manifest": both(self.built, self.built.manifest),
            "index": one(f"layouts/{built}/index.json"),
            "layout marker": one(f"layouts/{built}/oci-layout"),
            "lock": one(f"refs/{built}/lock.json"),
            "sif": one("sifs/*.sif"),
            "sif seal": one("sifs/*.seal"),
            "output seal": one(f"refs/{built}/*.seal"),
            "writer": one(f"toolchains/{built}"),
            "report": one(f"reports/{built}/*"),
            "inputs": one("inputs/small*"),
            "partial download": one("partial/*"),
            "lock file": one(f"locks/sif-{built}*"),
            "hold": one("holds/*"),
            "host": one("hosts/*"),
            "reference": one("refs/*.json", self.names["ref"]),
            "pulled layer": both(self.pulled, self.pulled.layers[1]),
            "pulled config": both(self.pulled, self.pulled.config),
            "pulled manifest": both(self.pulled, self.pulled.manifest),
            "pulled index": one(f"layouts/{pulled}/index.json"),
            "pulled lock": lock,
            "pulled sbom": one(f"refs/{pulled}/sbom.cdx.json"),
            "pulled sbom seal": one(f"refs/{pulled}/sbom*.seal"),
            "pulled document": [blob(sha256(lock[0]))],
            "pulled sif": [*sif, blob(sha256(sif[0]))],
            "pulled sif seal": one(f"refs/{self.sif_digest[7:]}/image.sif.seal"),
        }

    def _copy(self, source, target, tools):
        """By hard links, so `damage` must not write into a file."""
        for part in [*source.iterdir(), *source.glob("toolchains/*")]:
            copy = target / part.relative_to(source)
            if part.is_file():
                copy.unlink(missing_ok=True)
                os.link(part, copy)
            elif part.name == "toolchains":
                copy.mkdir(parents=True, exist_ok=True)
            elif tools or part.parent == source:
                shutil.rmtree(copy, ignore_errors=True)
                shutil.copytree(part, copy, symlinks=True, copy_function=_link_or_copy)

    def restore(self, tools=False):
        self._copy(self.top / "sound", self.store.root, tools)

    def damage(self, kind, way, generator):
        first, *links = self.files[kind]
        if kind == "toolchain" and way != "one bit":  # also its seal, and a link
            other = {"cut": ".*", "emptied": "usr/bin/python3.*", "missing": "usr/lib/*/libz.so.1"}
            first = min(first.parents[2].glob(other[way]))
        content, before = bytearray(first.read_bytes()), first.stat()
        for path in (first, *links):
            path.unlink()
        if way == "missing":
            return
        if way == "one bit" and content:
            content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        elif way == "cut" and content:
            del content[generator.randrange(len(content)) :]
        first.write_bytes(b"" if way == "emptied" else content)
        first.chmod(before.st_mode)
        os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
        for link in links:
            os.link(first, link)

    def run(self, name):
        """Its exit code, and all that it gave out or else its error."""
        folder = self.top / "work"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if name == "rebuild":
            for record in self.lower_records:
                record.unlink(missing_ok=True)
        new = f"{self.host}/new{next(self.serial)}"
        verb, *words = (word.format(new=new, **self.names) for word in COMMANDS[name].split())
        sources = [] if verb in ("cache", "pick") else self.sources
        with chdir(folder):
            code, out, err = command_line(verb, *sources, *words)
        self.notes = err
        given = {str(p.relative_to(folder)): sha256(p) for p in folder.rglob("*") if p.is_file()}
        if name == "serve" and "ran.sif" in given:  # the stand-in got these bytes, and serves none
            return 0, given
        if code:
            assert given.keys() <= {"received"}, f"a failure left output behind: {out}{err}"
            return code, out + err
        if verb == "publish":
            client = Client(parse_reference(new))
            given = {tag: client.get_manifest(tag).content for tag in client.tags()}
        elif verb in ("export", "audit", "verify", "deploy"):
            given["stdout"] = out
        elif name == "job":  # what the node will read
            self.built.check()
            given["writer"] = zipfile.ZipFile(
                writer_path(self.store.root, self.built.digest)
            ).testzip()
        elif name == "pull":
            read_layout(self.pulled.path).check()
        return 0, given

    def sound(self, name):
        if name not in self.expected:
            self.restore()
            self.expected[name] = self.run(name)
            assert self.expected[name][0] == 0, self.expected[name]
        return self.expected[name]


def _link_or_copy(source, target):
    return shutil.copy2(source, target) if source.endswith(".part") else os.link(source, target)


def remembered(read):
    """Reading the tools' debs, the same ones each time, would take most of this test's time."""
    seen = {}

    def quick(path, *rest):
        if (key := sha256(path)) not in seen:
            seen[key] = read(path, *rest)
        return seen[key]

    return quick


@pytest.fixture(scope="module")
def world(debian_layer, tmp_path_factory):
    top = tmp_path_factory.mktemp("damage")
    write_program(top / "bin", "podman", _PODMAN)
    write_program(top / "bin", "apptainer", _APPTAINER)
    with pytest.MonkeyPatch.context() as patch, Registry(top / "registry") as registry:
        patch.setattr(DEBIAN, small_debian)
        patch.setattr(detect, "status", detect.status.__wrapped__)
        patch.setenv("PATH", f"{top}/bin:{os.environ['PATH']}")
        patch.setenv("DOCKER_HOST", f"unix://{top}/no-engine.sock")
        patch.setenv("HF_HOME", str(top / "hf"))
        project = write_project(top, package="vllm", version="0.10.2")
        patch.setenv("VLLM_IMAGES_CACHE", str(top / "store"))
        for reader in ("deb_copyright", "deb_source"):
            patch.setattr(bill, reader, remembered(getattr(bill, reader)))
        yield World(top, registry.host, *project)


def cases(kind):
    readers, generator = READERS[kind].split(), random.Random(f"{THOROUGH} {kind}")
    if THOROUGH:
        others = [(name, generator.choice(WAYS)) for name in COMMANDS if name not in readers]
        return [*itertools.product(readers, WAYS), *others]
    pairs = zip(itertools.cycle(readers), itertools.cycle(WAYS))
    return list(itertools.islice(pairs, max(len(readers), len(WAYS))))


@pytest.mark.parametrize("kind", READERS)
def test_damage_gives_the_right_bytes_or_a_clear_error(world, kind):
    faults = []
    for name, way in cases(kind):
        expected = world.sound(name)
        world.restore()
        world.damage(kind, way, random.Random(f"{THOROUGH} {kind} {name} {way}"))
        if (kind, name) == ("partial download", "rebuild"):
            world.files["wheel"][0].unlink()
        try:
            code, result = found = world.run(name)
        finally:
            if kind == "toolchain":
                world.restore(tools=True)
        if name == "check":
            if code != (way != "missing" and "seal" not in kind) and name in READERS[kind].split():
                faults.append((name, way, found))
        elif found != expected:
            excused = kind in MAY_FAIL or (way == "missing" and kind in MAY_BE_MISSED)
            excused |= name == "job" and "is not built" in result and "again" not in world.notes
            if (name, way, code) == ("export", "missing", 0):  # it downloads nothing, and says so
                assert "are left out" in world.notes
            elif not (excused and code in (1, 2, 3) and "\nfix: " in result):
                faults.append((name, way, found))
    assert not faults, "\n".join(f"{name}, {way}: {found!s:.600}" for name, way, found in faults)


def test_every_folder_of_the_store_has_a_kind(world):
    root = world.store.root
    damaged = {paths[0].relative_to(root).parts[0] for paths in world.files.values()}
    sound = world.top / "sound"
    filled = {path.relative_to(sound).parts[0] for path in sound.glob("*/**/*") if path.is_file()}
    assert (world.files.keys(), filled - damaged) == (READERS.keys(), set())


@pytest.mark.parametrize("name", ["sif", "publish"])
def test_a_sif_that_rots_with_no_trace_in_its_times_is_not_passed_on(world, name):
    expected = world.sound(name)
    world.restore()
    seal = ChecksumFile.beside(sif := world.files["sif"][0], world.store)
    world.damage("sif", "one bit", random.Random(0))
    seal.put(sif, seal.digest)
    assert world.run(name) == expected


def test_the_user_s_sif_is_a_file_of_its_own(world):
    expected = world.sound("publish")
    world.restore()
    output = world.top / "mine.sif"

    def write():
        code, _, notes = command_line("sif", world.names["spec"], "--output", output)
        assert code == 0
        return notes

    write()
    good = output.read_bytes()
    with output.open("r+b") as file:
        file.seek(40_000)
        file.write(b"edit")
    assert world.files["sif"][0].read_bytes() == good
    assert world.run("publish") == expected
    assert ("has changed" in write(), output.read_bytes() == good) == (True, True)
    output.write_bytes(good + b"an overlay")
    assert ("has grown" in write(), output.read_bytes() == good + b"an overlay") == (True, True)


def test_a_damaged_sif_in_the_registry_can_be_replaced(world):
    world.restore()
    sif, repo = world.files["sif"][0], f"{world.host}/replaced"
    good = sif.read_bytes()
    world.damage("sif", "one bit", random.Random(0))
    ChecksumFile.beside(sif, world.store).put(sif)  # as release 0.1.0 trusted it
    publish = ("publish", world.names["spec"], repo)
    bad = world.must(*publish, "--sif")["sif"]
    world.restore()
    assert "--replace-sif" in command_line(*publish, "--sif")[2]

    first, second = (world.must(*publish, "--replace-sif") for _ in range(2))
    assert (bad != first["sif"] == second["sif"], second["uploaded"]) == (True, [])
    client = Client(parse_reference(repo))
    for tag in (tag for tag in first["tags"] if tag.endswith("-sif")):
        assert first["sif"].endswith(client.get_manifest(tag).blob.digest)
    world.must("pull", f"{repo}:small", "--sif", world.top / "pulled.sif")
    assert (world.top / "pulled.sif").read_bytes() == good
