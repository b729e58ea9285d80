"""The hooks through which hijax finds the kernels."""

from collections.abc import Callable
from typing import Any

import hijax
from hijax_qarray.kernels import Declined, find_chip, plain_form


def _find(primitive: Any, platform: str) -> Callable[..., Any] | None:
    """The kernel, or None if this needs none. Raises `Declined` if it could use one."""
    if platform != "cuda" or (chip := find_chip(platform)).capability is None:
        return None
    if (form := plain_form(primitive, chip)) is None or form.is_direct:
        return None
    # Importing Mosaic takes most of a second, which a program without a GPU is spared.
    from hijax_qarray_gpu import _choice, _trust

    plan, kernel = _choice.find(primitive, chip)
    if chip.is_present and (fault := _trust.fault(plan)):
        raise Declined(f"the kernel {fault}")
    return kernel


@hijax.hookimpl
def hijax_kernel(primitive: Any, platform: str) -> Callable[..., Any] | None:
    try:
        return _find(primitive, platform)
    except Declined:
        return None


@hijax.hookimpl
def hijax_why_no_kernel(primitive: Any, platform: str) -> str | None:
    try:
        _find(primitive, platform)
    except Declined as reason:
        return str(reason)
    return None
