"""Settings shared by every test in the repository."""

import os

# XLA reads its flags once, when its backend starts. Mesh tests need several devices, and the arrays
# are so small that optimizing their machine code would take far longer than running it.
for flag in ("--xla_force_host_platform_device_count=8", "--xla_backend_optimization_level=0"):
    if flag.partition("=")[0] not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()
