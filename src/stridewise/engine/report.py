"""What a model runs for given inputs, as data and as a table."""

import json
import math
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from stridewise.runtime import Program

_LAYER_WIDTH = 44


@dataclass(frozen=True)
class CallReport:
    layers: tuple[str, ...]
    """The layers of the user's model that this one call computes."""
    kernel: str
    detail: str
    flops: int
    """As the plain algorithm counts them, also where Winograd does fewer."""
    tasks: int
    is_conversion: bool
    considered: tuple[str, ...]
    """The other kernels, each with its cost or the reason why it declined."""
    seconds: float | None
    cycles: float = 0
    """The cost model's estimate, summed over the cores."""
    stage: int = 0


def _summed(a: CallReport, b: CallReport) -> CallReport:
    seconds = None if a.seconds is None or b.seconds is None else a.seconds + b.seconds
    flops, tasks, cycles = a.flops + b.flops, a.tasks + b.tasks, a.cycles + b.cycles
    return replace(a, flops=flops, tasks=tasks, cycles=cycles, seconds=seconds)


class ProgramRun(NamedTuple):
    stage: int
    program: Program
    seconds: Sequence[float] | None
    """The time of each call, if it was measured."""


@dataclass(frozen=True, repr=False)
class Report:
    calls: tuple[CallReport, ...]
    arena_bytes: int
    weight_bytes: int
    target: str
    threads: int
    precision: str
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls,
        runs: Sequence[ProgramRun],
        target: str,
        threads: int,
        precision: str,
        notes: Sequence[str],
    ) -> Self:
        """The report of some programs. A stage that ran several times has the sums of its runs."""
        rows: dict[Hashable, CallReport] = {}
        for stage, program, seconds in runs:
            seen: Counter[Hashable] = Counter()
            for index, call in enumerate(program.calls):
                row = CallReport(
                    call.layers, call.kernel, call.detail, int(call.flops), int(call.tasks),
                    call.is_conversion, call.considered, seconds[index] if seconds else None,
                    float(call.cycles), stage,
                )  # fmt: skip
                seen[kind := (stage, call.layers, call.kernel)] += 1
                key = kind, seen[kind]
                rows[key] = _summed(rows[key], row) if key in rows else row
        calls = tuple(sorted(rows.values(), key=lambda call: call.stage))
        arena = max((int(run.program.arena_bytes) for run in runs), default=0)
        weights = sum({run.stage: int(run.program.weight_bytes) for run in runs}.values())
        repeats = Counter(run.stage for run in runs).items()
        notes = [*notes, *(f"Stage {stage} ran {n} times." for stage, n in repeats if n > 1)]
        notes += dict.fromkeys(note for run in runs for note in run.program.notes)
        return cls(calls, arena, weights, target, threads, precision, tuple(notes))

    @property
    def stages(self) -> int:
        """How many programs the model ran. It is 1 unless a size or a branch depends on data."""
        return len({call.stage for call in self.calls}) or 1

    @property
    def conversions(self) -> int:
        """How many calls do nothing but change a tensor's layout."""
        return sum(call.is_conversion for call in self.calls)

    @property
    def flops(self) -> int:
        return sum(call.flops for call in self.calls)

    @cached_property
    def cycles(self) -> float:
        return sum(call.cycles for call in self.calls)

    @property
    def seconds(self) -> float | None:
        times = [call.seconds for call in self.calls if call.seconds is not None]
        return sum(times) if times else None

    def to_json(self) -> str:
        derived = ("stages", "conversions", "flops", "seconds")
        totals = {name: getattr(self, name) for name in derived}
        return json.dumps(asdict(self) | totals, indent=2)

    def table(self, considered: bool = False) -> str:
        """One row for each call. `considered` lists under each the kernels that lost."""
        header = ["layers", "kernel", "detail", "tasks", "MFLOP"]
        header += ["ms", "est. ms", "share", "GFLOP/s"] if self.seconds else []
        rows = table([header, *map(self._cells, self.calls)], word_columns=3).split("\n")
        lines, stage = rows[:2], None if self.stages > 1 else 0
        for each, row in zip(self.calls, rows[2:], strict=True):
            if each.stage != stage:
                lines.append(f"stage {(stage := each.stage)}:")
            lines += [row, *(f"    not {printable(x)}" for x in each.considered if considered)]
        return "\n".join([*lines, "", *self._summary(), *self.notes])

    def __repr__(self) -> str:
        return self.table()

    def _cells(self, call: CallReport) -> list[str]:
        first, *fused = call.layers or ("",)
        layers = printable(first) + (f" +{len(fused)}" if fused else "")
        if len(layers) > _LAYER_WIDTH:
            layers = "..." + layers[3 - _LAYER_WIDTH :]  # names differ most at their ends
        cells = [layers, call.kernel, call.detail, str(call.tasks), f"{call.flops / 1e6:,.1f}"]
        if call.seconds is not None and (total := self.seconds):
            rate = call.flops / max(call.seconds, 1e-9) / 1e9
            # The model knows no clock, so its cycles are scaled to the measured total.
            estimate = total * call.cycles / (self.cycles or 1)
            cells += [f"{call.seconds * 1e3:.3f}", f"{estimate * 1e3:.3f}"]
            cells += [f"{call.seconds / total:.1%}", f"{rate:.0f}"]
        return cells

    def _summary(self) -> list[str]:
        work = (
            f"{counted(len(self.calls), 'call')}, {counted(self.conversions, 'conversion')}, "
            f"{self.flops / 1e9:,.2f} GFLOP"
        )
        if self.stages > 1:
            work = f"{self.stages} stages, {work}"
        if self.seconds:
            work += f" in {self.seconds * 1e3:,.2f} ms"
        return [
            work,
            f"arena {mebibytes(self.arena_bytes)}, weights {mebibytes(self.weight_bytes)}; "
            f"{self.target}, {self.precision}, {counted(self.threads, 'thread')}",
        ]


def printable(text: str) -> str:
    """Text from a model, with whatever a terminal would obey spelled out instead."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"


def table(rows: Sequence[Sequence[str]], word_columns: float = math.inf) -> str:
    """Rows as aligned columns, under the first as a header. Numbers, after the words, go right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = [str.ljust if column < word_columns else str.rjust for column in range(len(widths))]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    aligned = ("  ".join(map(operator.call, aligners, line, widths)) for line in lines)
    return "\n".join(map(str.rstrip, aligned))
