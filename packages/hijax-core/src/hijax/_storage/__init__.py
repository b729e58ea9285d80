"""Checkpoints: trees of arrays and hi values in safetensors files. See docs/file-format.md."""
