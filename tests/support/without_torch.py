"""A pytest plugin, which skips the tests that turn out to need one of the heavy packages: `-p` and this module."""

import pytest

ABSENT = {"cuda", "llama_cpp", "peft", "playwright", "ray", "schemathesis", "torch", "transformers"}


def _lacking(error):
    """The package, if its absence is what the error comes from."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in ABSENT:
            return error.name
        if isinstance(error, RuntimeError) and "No module named 'cuda'" in str(error):  # from NVRTC's own process
            return "cuda"
        error = error.__cause__ or error.__context__
    return None


def _as_skipped(report, node, call):
    if report.failed and call.excinfo and (package := _lacking(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"Skipped: needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _as_skipped((yield), item, call)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _as_skipped(report, collector, getattr(report, "call", None))
