"""How a net's speed grows with threads, and whether its calls have tasks enough for many more.

python -m benchmarks.scaling [NET] [--cores 64]
"""

from __future__ import annotations

import argparse
from functools import partial

import stridewise as sw
from benchmarks import exports, zoo
from benchmarks.notation import parse_sizes
from benchmarks.race import median_seconds
from stridewise.runtime.peak import measure_flops
from stridewise.settings import default_threads

HEAVY_SHARE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("net", nargs="?", default="nnunet3d")
    parser.add_argument("--shape", type=parse_sizes)
    parser.add_argument("--cores", type=int, default=64, help="hold the task counts against this")
    options = parser.parse_args()
    net, example = zoo.build(options.net, options.shape)
    path, x, most = exports.onnx_file(net, example), example.numpy(), default_threads()

    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    models = {count: sw.compile(path, threads=count) for count in counts}
    times = median_seconds({str(count): partial(models[count], x) for count in counts}, rounds=5)
    peaks = {count: measure_flops(count) for count in counts}
    for count in counts:
        seconds = times[str(count)]
        print(
            f"{count:3} threads {seconds * 1e3:9.1f} ms {times['1'] / seconds:6.2f}× "
            f"(the FMA peak: {peaks[count] / peaks[1]:.2f}×)"
        )

    report = models[most].profile(x)
    heavy = [call for call in report.calls if call.seconds >= HEAVY_SHARE * report.seconds]
    narrow = [call for call in heavy if call.tasks < options.cores]
    print(
        f"\n{len(heavy)} calls take {HEAVY_SHARE:.0%} of the time or more, "
        f"and {len(narrow)} of them have fewer than {options.cores} tasks."
    )
    for call in narrow:
        print(f"{call.tasks:5} tasks {call.seconds / report.seconds:6.1%}  {call.layers[0]}")


if __name__ == "__main__":
    main()
