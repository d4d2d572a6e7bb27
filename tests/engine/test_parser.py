"""Our parser of vLLM's arguments beside the image's own, for every flag that it has."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from vllm_images.serving.arguments import Arguments

TEXTS = st.sampled_from(["a", "7", "-1", "a b", "-a b", "a=b", "a.b", "ü", '{"k": 1}'])
KEYS = st.lists(st.sampled_from(["a", "b_c"]), min_size=1, max_size=2).map(".".join)
LEAVES = st.sampled_from(["a", "1", "true", "[1]", '{"a": 2}', "x,y"])
# These are read before the other flags are parsed, or are no flags for the parser itself.
SPECIAL = ("config", "model")


class Vllm:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.flags = json.loads(process.stdout.readline())
        self.names = sorted(
            name
            for name, flag in self.flags.items()
            if (flag["switch"] or flag["plain"]) and name not in SPECIAL
            # Some releases keep a flag's opposite as a setting of its own, and then combine them.
            if not (name.startswith("disable_") and f"enable{name[7:]}" in self.flags)
        )

    def parse(self, words):
        print(json.dumps(words), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@pytest.fixture(scope="module")
def vllm(user, sandbox):
    program = Path(__file__).with_name("vllm_parser.py").read_text()
    command = ["apptainer", "exec", "--env", "VLLM_IMAGES_CPU=1", sandbox, "python", "-c", program]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env, folder = os.environ | user.env, user.folder()
    with subprocess.Popen(command, env=env, cwd=folder, text=True, **streams) as process:
        yield Vllm(process, folder)


def long_name(name):
    return "--" + name.replace("_", "-")


@st.composite
def spelling(draw, flag):
    word = draw(st.sampled_from([each for each in flag["spellings"] if each != "-O"]))
    if word.startswith("--"):
        word = word[: len(word) - draw(st.sampled_from([0, 0, 1, 2, 5]))]
        word = "--" + word[2:].replace("-", draw(st.sampled_from("-_")))
    # Like any abbreviation that fits several flags, `--co` is refused by vLLM too.
    assume(not "--config".startswith(word))
    return word


@st.composite
def option(draw, flag, dotted):
    word = draw(spelling(flag))
    if flag["switch"]:
        return [word]
    if dotted:
        word += f".{draw(KEYS)}{draw(st.sampled_from(['', '+']))}"
    values = (
        [draw(LEAVES)] if dotted else draw(st.lists(TEXTS, min_size=1, max_size=1 + flag["list"]))
    )
    return [f"{word}={values[0]}"] if len(values) == 1 and draw(st.booleans()) else [word, *values]


def assert_read_alike(vllm, words, dotted=()):
    ours = Arguments.parse(words)
    theirs = vllm.parse(ours.words)
    assume(theirs)  # an abbreviation that fits several flags
    for name in vllm.names:
        flag, value = vllm.flags[name], theirs[name]
        if flag["switch"]:
            assert ours.switch(long_name(name)) == value, name
        elif name in dotted:
            assert ours.mapping(long_name(name)) == json.loads(value), name
        else:
            values = ours.values(long_name(name))
            assert (values and (list(values) if flag["list"] else values[0])) == value, name


def test_no_flag_is_taken_for_another(vllm):
    everything = {long_name(name) for name in vllm.flags}
    for name, flag in vllm.flags.items():
        for word in flag["spellings"]:
            [parsed] = Arguments().after([word]).options
            meant = {other for other in everything if parsed.means(other)}
            assert meant <= {long_name(name)}, word
            assert meant or Arguments((parsed,)).switch(long_name(name)) is not None, word


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_command_lines(vllm, data):
    names = data.draw(st.lists(st.sampled_from(vllm.names), min_size=1, max_size=3))
    names += data.draw(st.lists(st.sampled_from(names), max_size=2))  # repeats
    words = [word for name in names for word in data.draw(option(vllm.flags[name], False))]
    assert_read_alike(vllm, words)


@settings(suppress_health_check=list(HealthCheck))
@given(st.data())
def test_dotted_keys(vllm, data):
    name = data.draw(st.sampled_from(["hf_overrides", "additional_config", "compilation_config"]))
    options = st.lists(option(vllm.flags[name], True), min_size=1, max_size=4)
    words = [word for each in data.draw(options) for word in each]
    assert_read_alike(vllm, [*words, long_name(name), '{"whole": 1}'], dotted=[name])


@settings(suppress_health_check=list(HealthCheck))
@given(st.data())
def test_config_files(vllm, data):
    names = data.draw(st.lists(st.sampled_from(vllm.names), min_size=1, max_size=4))
    settings = {}
    for name in names:
        flag, key = vllm.flags[name], data.draw(st.sampled_from([name, long_name(name)[2:]]))
        values = (
            st.lists(TEXTS, min_size=1, max_size=2) if flag["list"] else TEXTS | st.integers(0, 9)
        )
        settings[key] = True if flag["switch"] else data.draw(values)
    (file := vllm.folder / "vllm.yaml").write_text(yaml.safe_dump(settings))
    config = data.draw(st.sampled_from([["--config", str(file)], [f"--config={file}"]]))
    assert_read_alike(vllm, [*data.draw(option(vllm.flags[names[0]], False)), *config])
