import pytest

import hijax


@pytest.fixture
def plugin():
    """Registers plugins for one test."""
    names = []

    def register(hooks, name):
        hijax.register_plugin(hooks, name)
        names.append(name)

    yield register
    for name in names:
        hijax.unregister_plugin(name)
