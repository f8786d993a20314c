"""What the operating system says of the CPU, and how many cores and how much memory it allows."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

DEVICES = Path("/sys/devices")
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Of the strongest core's. Arm's middle cores have about 0.8, and its little ones 0.4.
LEAST_CAPACITY = 0.6


def fast_cores(cpus: Collection[int]) -> int:
    """The physical performance cores among these CPUs, or with none, the others.

    SMT siblings share one core's multipliers, and every op would wait for an efficiency core's last task.
    """
    folders = {cpu: DEVICES / f"system/cpu/cpu{cpu}" for cpu in cpus}
    efficient = _cpu_list(_read(DEVICES / "cpu_atom/cpus"))  # Intel's
    capacities = {cpu: int(_read(each / "cpu_capacity") or 1) for cpu, each in folders.items()}
    least = LEAST_CAPACITY * max(capacities.values())
    fast = [cpu for cpu in cpus if cpu not in efficient and capacities[cpu] >= least] or cpus
    return len({_read(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast})


def _read(file: Path) -> str:
    """Empty where the system does not say."""
    return file.read_text().strip() if os.access(file, os.R_OK) else ""


def _cpu_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def usable_cores() -> int:
    """The fast cores that affinity and every enclosing cgroup's quota allow. More would only get throttled."""
    if sys.platform == "darwin":
        # Level 0 is the performance cores, or all the physical ones where there is one kind.
        return int(subprocess.check_output(["sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    if not MEMBERSHIP.exists():
        return os.cpu_count() or 1
    quotas = _limits("cpu", ("max", "cfs_quota_us", "cfs_period_us"))
    allowed = [max(1, quota // period) for quota, period in quotas]
    return min([fast_cores(os.sched_getaffinity(0)), *allowed])


def usable_memory(installed: int) -> int:
    limits = _limits("memory", ("max", "limit_in_bytes"))
    return min([installed, *(limit for (limit,) in limits)])


def _limits(controller: str, names: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in these files, of cgroup v2 and then v1, for each enclosing cgroup that sets a limit."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # v2 names none
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = CGROUPS / (controller if controllers else "") / ancestor
            words = " ".join(_read(folder / f"{controller}.{name}") for name in names).split()
            if words and words[0].isdigit():
                yield [int(word) for word in words]


def cpu_name() -> str:
    found = re.search(r"^model name.*?:(.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1].strip() if found else platform.machine()
