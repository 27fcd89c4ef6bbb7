"""Race single convolutions against the peers. `workloads/notation.py` explains the names.

python -m benchmarks.layer "1x32x64x64x64 o32 k3 p1" "1x32x19x23 g32 k5 p4 d2"
"""

from __future__ import annotations

import argparse

import torch

from benchmarks.engines import PEERS, Problem
from benchmarks.race import race, race_parser
from benchmarks.table import exit_status, tabulate
from workloads.arrays import channels_last
from workloads.notation import Layer


def layer_problem(layer: Layer, options: argparse.Namespace) -> Problem:
    torch.manual_seed(0)
    conv, example = layer.module(), torch.randn(layer.shape)
    return Problem(conv, example, options.threads, options.precision, options.winograd, True)


def main() -> int:
    parser = race_parser(__doc__, ["stridewise", "stridewise-cl", *PEERS], rounds=3)
    parser.add_argument("layers", nargs="+", type=Layer.parse)
    parser.add_argument("--explain", action="store_true", help="print the kernels considered")
    options = parser.parse_args()
    problems = {str(layer): layer_problem(layer, options) for layer in options.layers}
    results = (race(*item, options.engines, options.rounds) for item in problems.items())
    status = exit_status(tabulate(results, options, max(map(len, problems))))
    if options.explain:
        for name, problem in problems.items():
            report = problem.model.profile(channels_last(problem.example))
            print(f"\n{name}\n{report.table(considered=True)}")
    return status


if __name__ == "__main__":
    raise SystemExit(main())
