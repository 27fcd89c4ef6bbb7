"""Stridewise against its peers. Each command is a module: `python -m benchmarks.nets --help`."""

import os

# The peers read these once, as they load, so they are set before any benchmark imports one.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

HELD_TO_AVX2 = os.environ.get("STRIDEWISE_TARGET", "").lower() == "avx2"
if HELD_TO_AVX2:
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2", ONEDNN_MAX_CPU_ISA="AVX2"
    )
