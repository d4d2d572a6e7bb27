"""With --strict-skips, which CI gives, a skip that is not listed here is a failure."""

import pytest

# The start of a skip's reason, and why CI may do without that test.
EXPECTED = {
    "this machine has a libcuda.so of its own": "It is about a host that has none.",
    "enroot is not installed": "Neither Debian nor conda-forge has it.",
    "VLLM_IMAGES_TEST_OPENPBS is not set": "Neither has OpenPBS.",
    "needs Docker's classic store": "Newer engines use containerd's.",
    "this vLLM has no list of kernels": "Only the newest has one, and CI runs the oldest.",
    "this vLLM joins its nodes without Ray": "Only cu128 needs Ray, and its session tests that.",
    "only root can act as two users": "GitHub's runners are not root.",
}


def is_expected(reason, item):
    # They need a full vLLM. real.yml provides that, and asks for them with `-m real`.
    left_to_real = item.get_closest_marker("real") and item.config.option.markexpr != "real"
    return left_to_real or reason.startswith(tuple(EXPECTED))


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help=__doc__)


def checked(report, item):
    if item.config.option.strict_skips and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not is_expected(reason, item):
            report.outcome = "failed"
            report.longrepr = f"A skip that tests/support/skips.py does not expect: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return checked((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return checked((yield), collector)
