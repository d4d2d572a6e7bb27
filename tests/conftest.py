import os
import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support.own_model")
pytest_plugins = [
    "support.images",
    "support.apptainer",
    "support.engine",
    "support.gpu",
    "support.servers",
    "support.skips",
    "support.slow",
]

untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, database=None, max_examples=60, **untimed)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, which the tests' commands would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and Docker's share tags, so each lot goes to one worker."""
    for item in items:
        group = "docker" if item.get_closest_marker("docker") else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def private_store(tmp_path_factory):
    """No test touches the store of the person who runs it, or that of another worker."""
    os.environ["VLLM_IMAGES_CACHE"] = str(tmp_path_factory.mktemp("store"))
    os.environ.pop("VLLM_IMAGES_INSTALLATION", None)
