"""Mosaic GPU kernels for products with hijax's quantized arrays. Installing them turns them on."""

__all__ = ["KernelWarning"]


class KernelWarning(RuntimeWarning):
    """A kernel failed its check on this GPU, so plain XLA computes its products."""
