"""The options of the GPU suite. Every test in tests/gpu/ is marked `gpu`."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    group = parser.getgroup("the GPU suite")
    group.addoption("--target", help="A TARGET. By default the one that `pick` names.")
    group.addoption("--engine", help="By default Apptainer if it is installed, or else Docker.")
    group.addoption("--reports", type=Path, default=Path("reports/gpu"), help="For `ship`.")
    group.addoption("--rehearse", action="store_true", help="Run what can be run with --cpu.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
