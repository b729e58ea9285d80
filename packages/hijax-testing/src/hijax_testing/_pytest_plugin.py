"""Fixtures and a summary for pytest. JAX is imported only when a fixture is used."""

import collections
from collections.abc import Iterator
from typing import Any

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "hijax: a hijax conformance check")


@pytest.hookimpl(trylast=True)  # It traces each case, so `-k` and `-m` go first.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def has_nothing_to_test(item: pytest.Item) -> bool:
        applies = (mark := item.get_closest_marker("hijax")) and mark.kwargs.get("applies")
        return applies is not None and not applies()

    if idle := dict.fromkeys(filter(has_nothing_to_test, items)):
        config.hook.pytest_deselected(items=list(idle))
        items[:] = [item for item in items if item not in idle]


def pytest_terminal_summary(terminalreporter: Any) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for outcome in ("passed", "failed", "skipped", "xfailed"):
        for report in terminalreporter.stats.get(outcome, ()):
            if (
                getattr(report, "when", None) == "call"
                and ("hijax", True) in report.user_properties
            ):
                counts[report.wasxfail.partition(":")[0] if outcome == "xfailed" else outcome] += 1
    if counts:
        kinds = "passed", "failed", "skipped", "unsupported", "known fault"
        terminalreporter.write_line(
            "hijax conformance: " + ", ".join(f"{counts[k]} {k}" for k in kinds)
        )


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("hijax"):
        item.user_properties.append(("hijax", True))


def _platform() -> Any:
    from hijax_testing import _platform

    _platform.request_cpu_devices()
    return _platform


@pytest.fixture
def hijax_platform() -> str:
    """One of "cpu", "gpu" and "tpu". It is an error if `HIJAX_PLATFORM` names another."""
    return _platform().platform()


@pytest.fixture
def hijax_mesh() -> Iterator[Any]:
    """A mesh of up to 8 devices with one explicit axis "i", which is set for the test."""
    mesh = _platform().mesh()
    import jax

    with jax.set_mesh(mesh):
        yield mesh


@pytest.fixture
def hijax_auto_mesh() -> Any:
    """The same mesh with an Auto axis. It is not set."""
    platform = _platform()
    import jax

    return platform.mesh(axis_type=jax.sharding.AxisType.Auto)


@pytest.fixture
def hijax_key(request: pytest.FixtureRequest) -> Any:
    """A PRNG key that is seeded by the test's name."""
    import zlib

    _platform()
    import jax

    return jax.random.key(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def hijax_case(request: pytest.FixtureRequest) -> Any:
    """The case under test, for fixtures of a test that `parametrize_with_checks` decorates."""
    params = getattr(getattr(request.node, "callspec", None), "params", {})
    if "case" not in params:
        raise pytest.UsageError("hijax_case needs a test decorated with parametrize_with_checks.")
    return params["case"]
