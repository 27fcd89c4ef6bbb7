"""One engine serving one ONNX file in a fresh process that never imports torch."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.laps import laps


class Worker:
    """The parent's handle. Each method has the child do something, and waits for it."""

    def __init__(
        self, engine: str, model: Path, shape: tuple[int, ...], **environment: str
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, engine, model, json.dumps(shape)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
            cwd=Path(__file__).parent.parent,
        )

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()

    def run(self) -> float:
        """Gives the seconds that one inference took."""
        return self._ask("run")

    def turn(self, seconds: float) -> float:
        """Runs for so long, and gives the median seconds of one inference."""
        return self._ask(f"turn {seconds}")

    def output(self) -> np.ndarray:
        """The model's first output."""
        with tempfile.TemporaryDirectory() as folder:
            self._ask(f"save {Path(folder, 'output.npy')}")
            return np.load(Path(folder, "output.npy"))

    def release(self) -> None:
        self._ask("release")

    def mebibytes(self, field: str) -> float:
        """A figure from Linux's accounts of the process, such as VmHWM, Rss or Pss."""
        folder = Path("/proc", str(self._process.pid))
        text = (folder / "status").read_text() + (folder / "smaps_rollup").read_text()
        return int(re.search(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE)[1]) / 1024

    def _ask(self, command: str) -> float:
        print(command, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError("the worker has died")
        return float(answer)


def serve(engine: str, path: Path, shape: list[int]) -> None:
    import stridewise as sw
    from benchmarks import peers

    if engine == "stridewise":
        model = sw.compile(path)
    else:  # An older commit's package, which another worker may run, lacks this module.
        from stridewise.base.settings import default_threads

        model = getattr(peers, engine)(path, default_threads())
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    for line in sys.stdin:
        start = time.perf_counter()
        match line.strip().split(maxsplit=1):
            case ["run"]:
                model(x)
            case ["turn", seconds]:
                model(x)  # This one wakes the threads and fills the caches.
                print(statistics.median(laps(lambda: model(x), float(seconds))), flush=True)
                continue
            case ["save", file]:
                result = model(x)
                np.save(file, result if isinstance(result, np.ndarray) else result[0])
            case ["release"]:
                model.release(weights=True)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
