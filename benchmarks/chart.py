"""Draws the speed-ups of one race.

python -m benchmarks.nets --json race.json
python -m benchmarks.chart race.json docs/speed-ups.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.race import Result

PEER_NAMES = {
    "ncnn": "ncnn",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "torch-cl": "PyTorch channels-last",
    "torch-native": "PyTorch without oneDNN",
}


def draw(race: dict, path: Path) -> None:
    rows = [Result(row["name"], seconds=row["seconds"]) for row in race["results"]]
    rows = sorted((row for row in rows if row.speed_up), key=lambda row: row.speed_up)
    figure = Figure(figsize=(7.5, 1.1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row.name for row in rows], [row.speed_up for row in rows], color="#2f6fb0")
    labels = [f"{row.speed_up:.2f}× {PEER_NAMES[row.fastest(ours=False)]}" for row in rows]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.3 * rows[-1].speed_up)
    axes.set_xlabel(f"Speed-up over the fastest peer ({race['cpu']}, {race['threads']} threads)")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stridewise"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", type=Path, help="what --json wrote")
    parser.add_argument("picture", type=Path, help="an SVG or PNG file")
    options = parser.parse_args()
    draw(json.loads(options.race.read_text()), options.picture)


if __name__ == "__main__":
    main()
