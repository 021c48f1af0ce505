"""Memory limits, on folders that are laid out as the kernel lays out its own."""

import sys

import pytest

import camber
from camber.base import cgroups, memory

GB = 10**9


@pytest.fixture
def headroom(tmp_path):
    def measure(membership, mount, groups, root="/"):
        folder = tmp_path / "control groups"
        for group, files in groups.items():
            (folder / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / group / f"memory.{name}").write_text(f"{content}\n")
        escaped = str(folder).replace(" ", "\\040")
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:26 {root} {escaped} rw shared:4 - {mount}\n"
        )
        return cgroups.headroom(tmp_path)

    return measure


def test_a_parent_limits_a_nested_group_and_other_processes_count(headroom):
    groups = {
        "slurm/job": {"max": 2 * GB, "current": 3 * GB // 2},
        "slurm/job/step": {"max": "max", "high": "max", "current": GB // 10},
        "slurm/other": {"max": 1, "current": 1},
    }
    assert headroom("0::/slurm/job/step", "cgroup2 cgroup2 rw", groups) == GB // 2


def test_cached_files_count_as_free_but_shared_memory_does_not(headroom):
    stat = f"file {3 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {GB}"
    groups = {".": {"max": 4 * GB, "current": 4 * GB, "stat": stat}}
    assert headroom("0::/", "cgroup2 cgroup2 rw", groups) == 2 * GB


@pytest.mark.parametrize(("root", "folder"), [("/", "docker/a"), ("/docker/a", ".")])
def test_version_1_on_the_host_and_in_a_container(headroom, root, folder):
    stat = f"inactive_file 0\ntotal_inactive_file {GB // 2}"
    groups = {folder: {"limit_in_bytes": 2 * GB, "usage_in_bytes": GB, "stat": stat}}
    membership = "5:cpu:/\n4:memory:/docker/a\n0::/"
    assert headroom(membership, "cgroup cgroup rw,memory", groups, root) == 3 * GB // 2


def test_version_1_knows_the_limit_of_a_hidden_parent(headroom):
    stat = f"hierarchical_memory_limit {2 * GB}"
    groups = {".": {"limit_in_bytes": 2**63 - 4096, "usage_in_bytes": GB, "stat": stat}}
    assert headroom("4:memory:/pod/a", "cgroup cgroup rw,memory", groups, "/pod/a") == GB


def test_a_system_without_groups_has_no_limit(tmp_path):
    assert cgroups.headroom(tmp_path) == sys.maxsize


def test_the_limit_refuses_work(monkeypatch):
    monkeypatch.setattr(cgroups, "headroom", lambda: GB // 10)
    monkeypatch.setattr(memory.time, "monotonic", lambda: -1.0)  # no earlier answer is reused
    with pytest.raises(camber.CamberError, match="100 MB may be used"):
        memory.require_fit("This", GB // 5, "")
