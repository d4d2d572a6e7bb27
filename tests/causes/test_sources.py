"""Each rule's message is in the file that it names, in at least one real environment."""

import mmap
import os
import re
from pathlib import Path

import pytest

from vllm_images.diagnostics.explain.rules import rules
from vllm_images.diagnostics.explain.text import normalize, normalize_bytes

SOURCES = [(message, source) for rule in rules() for message, source in rule.messages.items()]
IN_WHEELS = [(message, source) for message, source in SOURCES if ": " not in source]


def test_every_message_names_a_file_or_a_project():
    for message, source in SOURCES:
        assert re.fullmatch(r"[\w.-]+(/[\w.-]+)+|[^:]+: .+", source), message


def contains(path, message):
    if path.suffix in (".py", ".c"):
        # Python source cuts long messages into adjacent strings, some of them f-strings.
        source = re.sub(rb"""["']\s*\n\s*f?["']""", b"", path.read_bytes())
        return normalize(message).encode() in normalize_bytes(source)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(message.encode()) >= 0


@pytest.mark.real
def test_messages_are_in_their_sources():
    pythons = list(filter(None, os.environ.get("VLLM_IMAGES_TEST_PYTHONS", "").split(":")))
    sites = [site for p in pythons for site in Path(p).parents[1].glob("lib/*/site-packages")]
    # Wordings come and go, so only the shipped releases together have them all.
    if not all(
        any((site / f"vllm-{v}.dist-info").is_dir() for site in sites)
        for v in ("0.10.2", "0.19.1", "0.36.0")
    ):
        pytest.skip("VLLM_IMAGES_TEST_PYTHONS must name an environment of each target")
    missing = [
        (message, source)
        for message, source in IN_WHEELS
        if not any((site / source).is_file() and contains(site / source, message) for site in sites)
    ]
    assert not missing, "\n".join(map(str, missing))
