"""`nox -s compile` runs this folder once for each chip, since a process can compile for only one."""

import os
import zlib


def pytest_addoption(parser):
    parser.addoption("--chip", choices=["A100", "H100", "B200"], default="H100")
    parser.addoption("--all", action="store_true", help="every combination, in place of a sample")


def pytest_generate_tests(metafunc):
    if "chip" in metafunc.fixturenames:
        metafunc.parametrize("chip", [metafunc.config.getoption("chip")])


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled(n): without --all, about one case in n runs")


def pytest_collection_modifyitems(config, items):
    """The chip is part of a case's name, so each chip gets another sample. HIJAX_THIN shrinks it."""
    thin = int(os.environ.get("HIJAX_THIN", 1))

    def is_kept(item):
        mark = item.get_closest_marker("sampled")
        return mark is None or zlib.crc32(item.name.encode()) % (mark.args[0] * thin) == 0

    if not config.getoption("all"):
        items[:] = filter(is_kept, items)
