"""The `cpu`, `gpu` and `tpu` sessions, for any noxfile. This module does not import JAX."""

import glob
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

_ASSERT_BACKEND = "from hijax_testing._platform import platform; print('JAX runs on', platform())"


def _gpu_extra() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True, check=False)
    driver = found.stdout.partition(".")[0].strip()
    if found.returncode or not driver.isdigit():
        return None
    return "jax[cuda13]" if int(driver) >= 580 else "jax[cuda12]"


def _tpu_extra() -> str | None:
    """Look for Google's PCI vendor id on a device of the processing accelerator classes."""
    for device in glob.glob("/sys/bus/pci/devices/*"):
        with open(f"{device}/vendor") as vendor, open(f"{device}/class") as kind:
            if vendor.read().strip() == "0x1ae0" and kind.read()[:4] in ("0x12", "0xff"):
                return "jax[tpu]"
    return "jax[tpu]" if os.environ.get("TPU_ACCELERATOR_TYPE") else None


_EXTRAS: dict[str, Callable[[], str | None]] = {
    "cpu": lambda: "jax",
    "gpu": _gpu_extra,
    "tpu": _tpu_extra,
}


def nox_sessions(*, install: Sequence[str] = (".",), pytest_args: Sequence[str] = ()) -> None:
    """Define the nox sessions `cpu`, `gpu` and `tpu`, which run pytest on that platform.

    Each stops before installing anything if its device is missing, and fails if JAX ends up on
    another backend. With `nox --no-venv` they use the current environment as it is.

    Args:
        install: What to pass to `pip install`. It must bring in hijax-testing.
        pytest_args: Arguments for pytest. Those after `--` on the command line are added.
    """
    import nox

    def define(platform: str) -> None:
        def session(session: Any) -> None:
            if session.venv_backend != "none":
                if (requirement := _EXTRAS[platform]()) is None:
                    session.error(
                        f"This machine has no {platform.upper()} that can be found. If JAX is "
                        f"already set up for one, run: nox -s {platform} --no-venv"
                    )
                session.install(requirement, *install)
            env = {
                "HIJAX_PLATFORM": platform,
                **({"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}),
            }
            session.run("python", "-c", _ASSERT_BACKEND, env=env)
            session.run("python", "-m", "pytest", *pytest_args, *session.posargs, env=env)

        session.__doc__ = f"Run the conformance suite on {platform.upper()}."
        nox.session(name=platform, default=False)(session)

    for platform in _EXTRAS:
        define(platform)
