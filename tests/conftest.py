import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores

import pytest

from tapgate.model.device import select_device

DEVICE = select_device()


@pytest.fixture(scope="session")
def device():
    return DEVICE


def forbid_skip(report):
    """With TAPGATE_STRICT set, as in CI, a missing package or tool must not pass for a green run."""
    if os.environ.get("TAPGATE_STRICT") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped under TAPGATE_STRICT: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("needs_gpu") else forbid_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))
