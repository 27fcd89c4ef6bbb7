"""Shows that a saved tensor loads in its own type without a copy, however large it is.

python -m benchmarks.loading [--mebibytes 256]
"""

from __future__ import annotations

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import stridewise as sw

ROW = 1024


def lookup_model(table: np.ndarray) -> sw.Model:
    """Picks one row of the table. That packs nothing, so loading is all that is measured."""
    weight = numpy_helper.from_array(table, "table")
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "index"], ["row"])],
        "lookup",
        [helper.make_tensor_value_info("index", TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("row", weight.data_type, [1, ROW])],
        [weight],
    )
    return sw.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256)
    size = parser.parse_args().mebibytes << 20
    for dtype in map(np.dtype, ("float32", "float16", "uint8")):
        table = np.resize(np.arange(251, dtype=dtype), (size // dtype.itemsize // ROW, ROW))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.safetensors")
            lookup_model(table).save(path)
            tracemalloc.start()  # NumPy reports its buffers to it
            start = time.perf_counter()
            model = sw.load(path)
            seconds, (_, peak) = time.perf_counter() - start, tracemalloc.get_traced_memory()
            tracemalloc.stop()
            np.testing.assert_array_equal(model(np.array([len(table) - 1])), table[-1:])
            print(
                f"{dtype.name:<8} file {path.stat().st_size >> 20} MiB, loaded in "
                f"{seconds * 1e3:.1f} ms, allocating {peak / (1 << 20):.2f} MiB"
            )


if __name__ == "__main__":
    main()
