"""The number of threads respects a container's CPU quota."""

import os

import pytest

from tilewright.runtime._native import cpu_quota
from tilewright.targets.host import usable_cores

UNIFIED = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
LEGACY = (
    "31 25 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def legacy(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    "mounts, groups, files, expected",
    [
        (UNIFIED.format("/"), "0::/", {"cpu.max": "200000 100000"}, 2),
        (UNIFIED.format("/"), "0::/", {"cpu.max": "max 100000"}, None),
        (UNIFIED.format("/"), "0::/", {"cpu.max": "1000 100000"}, 1),
        (UNIFIED.format("/"), "0::/", {"cpu.max": "5 0"}, None),
        (UNIFIED.format("/"), "0::/a/b/c", {"a/cpu.max": "250000 100000", "a/b/c/cpu.max": "800000 100000"}, 3),
        (UNIFIED.format("/"), "0::/a/b", {"a/cpu.max": "max 100000", "a/b/cpu.max": "4 1", "z/cpu.max": "1 1"}, 4),
        (UNIFIED.format(r"/my\040pod"), "0::/my pod/app", {"cpu.max": "6 1", "app/cpu.max": "5 1"}, 5),
        (UNIFIED.format("/pod"), "0::/pods", {"cpu.max": "1 1"}, None),
        (LEGACY.format("/"), "5:cpuset:/x\n4:cpu,cpuacct:/a/b", legacy("a", 150000) | legacy("a/b", -1), 2),
        (LEGACY.format("/docker/7"), "4:cpu,cpuacct:/docker/7\n0::/", legacy(".", 300000), 3),
        (UNIFIED.format("/") + LEGACY.format("/"), "4:cpu,cpuacct:/\n0::/", legacy(".", -1), None),
        ("nonsense - \n", "", {}, None),
    ],
)
def test_the_least_quota_up_the_tree_counts(mounts, groups, files, expected, tmp_path):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(os.fsencode(tmp_path)) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quota(os.fsencode(tmp_path)) is None
    assert 1 <= usable_cores() <= os.cpu_count()
