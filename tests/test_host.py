"""The memory that is left under the limits of a container and of `ulimit`."""

import psutil
import pytest

from nag_jax import _host

GIGABYTE = 10**9


@pytest.mark.parametrize(
    ("line", "limit_file"),
    [
        ("0::/jobs/ours", "jobs/memory.max"),
        ("0::/", "memory.max"),
        ("4:cpu,memory:/hidden", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_limit(line, limit_file, tmp_path, monkeypatch):
    (tmp_path / "jobs/ours").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    (tmp_path / "jobs/ours/memory.max").write_text("max\n")
    (tmp_path / limit_file).write_text(f"{GIGABYTE}\n")
    (tmp_path / "cgroup").write_text(f"{line}\n")
    monkeypatch.setattr(_host, "_OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(_host, "_GROUPS", tmp_path)
    monkeypatch.setattr(_host, "_group_limits", _host._group_limits.__wrapped__)
    assert _host._group_limits() == [GIGABYTE]
    assert _host.host_memory() < GIGABYTE


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="It is not enforced.")
def test_ulimit(monkeypatch):
    limit = psutil.Process().memory_info().vms + GIGABYTE

    def rlimit(_, kind):
        return (limit if kind == psutil.RLIMIT_AS else psutil.RLIM_INFINITY,) * 2

    monkeypatch.setattr(psutil.Process, "rlimit", rlimit)
    assert _host.host_memory() == pytest.approx(GIGABYTE, rel=0.1)
