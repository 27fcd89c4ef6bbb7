"""The machine's cores, caches and memory, and how much of them this process may use.

Each system has a module here with the same functions: `cores`, `allowed_cpus`, `cpu_quota`,
`memory_limit`, `emulates_x86`, `arm_features` and `enable_amx`.
"""

import functools
import os
import sys
from collections.abc import Iterable
from itertools import chain

from stridewise.base.hardware.topology import Core, grouped

if sys.platform == "win32":
    from stridewise.base.hardware import windows as system
elif sys.platform == "darwin":
    from stridewise.base.hardware import macos as system
else:
    from stridewise.base.hardware import linux as system

__all__ = ["Core", "core_groups", "cores", "memory_limit", "system"]


@functools.cache
def cores() -> tuple[Core, ...]:
    """All the machine's physical cores, fastest first.

    Where the system does not describe them, each logical CPU counts as a core.
    """
    found = system.cores() or _plain_cores(range(os.cpu_count() or 1))
    return tuple(sorted(chain(*grouped(found)), key=lambda core: -core.speed))


def core_groups() -> list[list[Core]]:
    """The cores that this process can keep busy, in groups that share a last-level cache.

    The fastest group comes first, and so does the fastest core in each. There is always a core.
    """
    allowed = system.allowed_cpus()
    usable = [core for core in cores() if core.cpus & allowed]
    # A container may show fewer CPUs than it has, or number them differently.
    usable += _plain_cores(allowed.difference(*(core.cpus for core in usable)))
    # The quota is rounded down: a thread that is throttled in mid-task holds up all the others.
    return grouped(usable[: max(1, int(min(len(usable), system.cpu_quota())))])


@functools.cache
def memory_limit() -> float:
    """The most bytes that this process can ever have: the machine's, or its container's."""
    return system.memory_limit()


def _plain_cores(cpus: Iterable[int]) -> list[Core]:
    return [Core(frozenset({cpu})) for cpu in cpus]
