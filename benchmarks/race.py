"""The method: check each engine's output, then time them in interleaved rounds."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from benchmarks.engines import ENGINES, Problem, Run, Unavailable, pytorch
from benchmarks.laps import laps
from benchmarks.peak import Peak
from stridewise.base import settings
from workloads.arrays import relative_error

TOLERANCE = {"float32": 2e-4, "reduced": 1e-2, "bfloat16": 3e-2}


@dataclass
class Result:
    name: str
    flops: int = 0
    """As a direct convolution counts them, so Winograd can exceed the CPU's peak."""
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    """Why an engine was not timed."""
    peak_flops: float | None = None
    """The CPU's FMA peak in the same rounds, since it swings as the engines' times do."""

    def fastest(self, *, ours: bool) -> str | None:
        side = [name for name in self.seconds if name.startswith("stridewise") == ours]
        return min(side, key=self.seconds.__getitem__, default=None)

    @property
    def reduced_gain(self) -> float | None:
        """How many times as fast reduced precision was as the race's own, if both took part."""
        plain, reduced = map(self.seconds.get, ("stridewise", "stridewise-reduced"))
        return plain / reduced if plain and reduced else None

    @property
    def speed_up(self) -> float | None:
        ours, peer = self.fastest(ours=True), self.fastest(ours=False)
        return self.seconds[peer] / self.seconds[ours] if ours and peer else None


def median_seconds(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    turn: float = 0.2,
    pause: float = 0.1,
    seconds: float = 0,
) -> dict[str, float]:
    """In each round, every engine gets a turn of `turn` seconds, or of one run if that is longer.

    The pause lets the previous engine's threads stop spinning. More rounds follow until `seconds`
    have passed, since a shared machine's speed can swing for seconds at a time.
    """
    samples: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for name, run in runs.items():
            time.sleep(pause)
            times = laps(run, turn)
            samples[name] += times[1:] or times  # the first lap wakes threads and fills caches
    return {name: statistics.median(times) for name, times in samples.items()}


def race(name: str, problem: Problem, engines: list[str], rounds: int, **pace: float) -> Result:
    """With no rounds, the one run that is checked is timed. That suits runs that take minutes."""
    result, reference = Result(name), _timed(pytorch(problem))
    runs: dict[str, Run] = {}
    torch.compiler.reset()  # or it would stop compiling after eight nets of one class
    for engine in engines:
        ours, own = engine.startswith("stridewise"), problem.of(engine)
        try:
            run = ENGINES[engine](own)
            output, seconds = reference if engine == "torch" else _timed(run)
            error = result.errors[engine] = relative_error(output, reference[0])
        except Unavailable as reason:
            result.absent[engine] = str(reason)
            continue
        except Exception as failure:  # one engine's failure should not cost the whole table
            result.absent[engine] = f"FAILED with {failure!r:.300}"
            continue
        if not error <= TOLERANCE[own.precision]:
            result.absent[engine] = f"FAILED with an error of {error:.1e}"
            if ours or not error <= TOLERANCE["bfloat16"]:
                continue
            del result.absent[engine]  # a peer that is only a little off keeps its place
        runs[engine], result.seconds[engine] = run, seconds
        if ours and not result.flops:
            result.flops = own.model.explain(problem.example.numpy()).flops
        if not rounds:  # such runs are large, and their working memory would add up
            del runs[engine], run
            if ours:
                own.model.release()
    if rounds:
        peak = Peak(problem.threads)
        result.seconds = median_seconds({**runs, "peak": peak}, rounds, **pace)
        result.peak_flops = peak.flops / result.seconds.pop("peak")
    return result


def _timed(run: Run) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def race_parser(description: str, engines: list[str], rounds: int = 5) -> argparse.ArgumentParser:
    """A parser with the options that all races share."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def known_engines(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(ENGINES):
            raise argparse.ArgumentTypeError(f"no such engine: {', '.join(unknown)}")
        return text.split(",")

    parser.add_argument(
        "--engines",
        type=known_engines,
        default=engines,
        help=f"some of {','.join(ENGINES)} (cl: channels-last in; native: oneDNN off)",
    )
    parser.add_argument("--threads", type=int, default=settings.default_threads())
    parser.add_argument("--precision", choices=TOLERANCE, default="float32")
    parser.add_argument("--no-winograd", dest="winograd", action="store_false")
    parser.add_argument("--rounds", type=int, default=rounds, help="0 times one run of each")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser
