"""The plans of a few small nets for fixed targets, so that a change of costs shows as a diff.

To accept a change, run `PYTHONPATH=tests/support python tests/lowering/test_plan_snapshots.py`.
"""

from pathlib import Path

import pytest

from planning import TARGETS, apply, conv, graph_of, ones, plan
from stridewise.gradients import differentiate
from stridewise.graph import Concat, ConvTranspose, GroupNorm, MatMul, Reduce, Reshape, Softmax

SNAPSHOTS = Path(__file__).with_name("snapshots")


def unet(b, x):
    def block(x, channels, stride=1):
        y = conv(b, x, channels, 3, stride)
        y = b.add(GroupNorm(channels, 1e-5), y, ones(b, channels), ones(b, channels))
        return apply(b, "relu", y)

    skip = block(x, 32)
    low = block(block(skip, 64, stride=2), 64)
    upsampling = ConvTranspose((2,) * 3, (1,) * 3, (0,) * 3, (0,) * 3, 1)
    up = b.add(upsampling, low, ones(b, 64, 32, 2, 2, 2))
    return conv(b, block(b.add(Concat(1), up, skip), 32), 3)


def mobile(b, x):
    x = conv(b, x, 24, 3, stride=2)
    y = apply(b, "silu", conv(b, apply(b, "relu", conv(b, x, 144)), 144, 3, groups=144))
    x = conv(b, apply(b, "add", x, conv(b, y, 24)), 64, 3, stride=2)
    x = b.add(Reduce("max", (2, 3)), conv(b, x, 64, 3, groups=16))
    return b.add(Softmax(1), b.add(MatMul(), b.add(Reshape((1, 64)), x), ones(b, 64, 10)))


def deep(b, x):
    return conv(b, apply(b, "gelu", conv(b, conv(b, x, 256), 256, 3)), 21)


def gradient(b, x, weight):
    return b.add(ConvTranspose((1, 1), (1, 1), (1, 1), (1, 1), 1), x, weight)


NETS = {
    "unet": lambda: graph_of(unet, (1, 1, 24, 24, 24)),
    "mobile": lambda: graph_of(mobile, (1, 3, 224, 224)),
    "deep": lambda: graph_of(deep, (1, 71, 14, 14)),
    "gradient": lambda: (
        differentiate(graph_of(gradient, (2, 32, 28, 28), (32, 48, 3, 3)), [0, 1]).backward
    ),
}
CASES = [(name, "float32") for name in TARGETS if name != "amx"]
CASES += [(name, "bfloat16") for name in ("avx512bf16", "amx")]
CASES += [(name, "reduced") for name in ("avx512bf16", "avx2", "neon")]


def snapshot(isa, precision):
    lines = []
    for name, make in NETS.items():
        program = plan(make(), TARGETS[isa], precision=precision)
        lines.append(f"{name}: arena {program.arena_bytes}, scratch {program.scratch_bytes}")
        for call in program.calls:
            title = f"{call.kernel} {call.detail}".strip()
            lines.append(f"    {title}: {call.tasks} tasks, {call.cycles:.0f} cycles")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(("isa", "precision"), CASES)
def test_plans_match_their_snapshot(isa, precision):
    assert snapshot(isa, precision) == (SNAPSHOTS / f"{isa}-{precision}.txt").read_text()


if __name__ == "__main__":
    for isa, precision in CASES:
        (SNAPSHOTS / f"{isa}-{precision}.txt").write_text(snapshot(isa, precision))
