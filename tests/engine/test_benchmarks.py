"""The serving benchmarks run inside an image, which lacks some of the tool's dependencies."""

import shutil
from pathlib import Path

from support.cli import run_cli

CHECKOUT = Path(__file__).parents[2]
IMPORT_ALL = """
import pkgutil, benchmarks.serving as package
for module in pkgutil.iter_modules(package.__path__):
    __import__(f"benchmarks.serving.{module.name}")
    print(module.name)
"""


def test_each_can_be_imported_in_the_image(tool):
    target, env, folder = tool
    for part in ("benchmarks", "buildscripts"):
        shutil.copytree(CHECKOUT / part, folder / part)
    done = run_cli("run", *target, "--", "python", "-c", IMPORT_ALL, env=env, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert {"startup", "throughput", "batch", "kernels"} <= set(done.stdout.split())
