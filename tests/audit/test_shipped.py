"""The facts in the committed locks, and the real wheels and environments behind them."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from vllm_images.hardware.facts import Facts
from vllm_images.hardware.gpus import capabilities
from vllm_images.hardware.host import resolve_host
from vllm_images.hardware.judge import judge
from vllm_images.hardware.support import summary, support_table
from vllm_images.stacks.audit.gather import gather_tree
from vllm_images.stacks.lockfile import shipped_locks

PYTHONS = [Path(p) for p in os.environ.get("VLLM_IMAGES_TEST_PYTHONS", "").split(":") if p]


@pytest.fixture(params=list(shipped_locks()))
def lock(request):
    return shipped_locks()[request.param]


def test_a_shipped_stack_is_sound_and_named_for_its_cuda(lock):
    facts = Facts.from_json(lock.facts)
    assert judge(facts) == []
    assert f"cu{summary(facts).cuda.replace('.', '')}" == lock.name.removesuffix("-arm64")
    assert facts.architecture == lock.platform.architecture
    assert facts.arm == lock.name.endswith("-arm64")


def test_the_entrypoints_table_agrees_with_the_judge(lock):
    facts = Facts.from_json(lock.facts)
    table = support_table(facts)
    for capability in capabilities(facts.arm):
        entries = table["gpus"][f"{capability // 10}.{capability % 10}"]
        for driver in (
            (580, 595)
            if capability == 110
            else (575, 580, 595)
            if capability >= 100
            else (470, 535, 570, 580, 595)
        ):
            stops = driver < table["min_driver"] or any(
                e["severity"] == "error" and driver < (e["below_driver"] or 9999) for e in entries
            )
            host = replace(resolve_host(str(driver), f"sm_{capability}"), arm=facts.arm)
            findings = judge(replace(facts, compat=()), host)
            assert stops == any(finding.severity == "error" for finding in findings)


def site_of(python):
    (site,) = python.parents[1].glob("lib/python*/site-packages")
    return site


@pytest.mark.real
@pytest.mark.parametrize(
    ("vllm", "torch", "cause"),
    [("0.36.0", "2.8.0", "cuda-runtime-mismatch"), ("0.10.2", "2.10.0", "torch-abi-mismatch")],
)
def test_real_packages_that_do_not_match(tmp_path, vllm, torch, cause):
    for name, version in (("vllm", vllm), ("torch", torch)):
        info = f"{name}-{version}.dist-info"
        site = next((site for site in map(site_of, PYTHONS) if (site / info).is_dir()), None)
        if site is None:
            pytest.skip(f"VLLM_IMAGES_TEST_PYTHONS names no environment with {name} {version}")
        for file in (file for top in (name, info) for file in (site / top).rglob("*")):
            if file.suffix == ".so" or file.name in ("METADATA", "version.py"):
                link = tmp_path / file.relative_to(site)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
    first = judge(gather_tree([tmp_path], "3.13"))[0]
    assert (first.severity, first.cause) == ("error", cause)
