import inspect

from sphinx.application import Sphinx

import hijax
from hijax_testing._checks import CHECKS

project = "hijax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["examples"]
html_theme = "furo"
html_title = "hijax"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
# Only the docstrings of the modules that import these are needed.
autodoc_mock_imports = ["flax", "keras", "lineax", "optax"]


def list_checks(app: Sphinx, page: str, source: list[str]) -> None:
    """End the API reference with the first paragraph of each check's docstring."""
    if page == "api":
        rows = [["Check", "What it checks"]]
        for name, check in CHECKS.items():
            summary = (inspect.getdoc(check.function) or "").split("\n\n")[0]
            rows.append([f"`{name}`", " ".join(summary.split())])
        source[0] += "\n".join(["", *hijax.format_table(rows, markdown=True)])


def setup(app: Sphinx) -> None:
    app.connect("source-read", list_checks)
