"""The kernel cache stays within its limit, and evicts what was used longest ago."""

# RUN: %pytest %s

import os
import subprocess
import sys

import numpy as np
import pytest

import attnc

GRAPH = """
func.func @scale(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = attn.scale %x by FACTOR.0 : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path))
    return tmp_path


def use(folder, factor):
    """Compiles and checks a kernel. Returns the files that are new."""
    before = set(folder.iterdir())
    kernel = attnc.compile(GRAPH.replace("FACTOR", str(factor)))
    assert kernel(np.ones(1, np.float32)) == factor
    return set(folder.iterdir()) - before


def test_the_least_recently_used_goes(folder, monkeypatch):
    [oldest], [middle], [newest] = (use(folder, factor) for factor in (3, 5, 7))
    for date, entry in enumerate([oldest, middle, newest]):
        os.utime(entry, (date, date))
    monkeypatch.setenv("ATTNC_CACHE_SIZE", f"{oldest.stat().st_size * 3.5 // 1024:.0f}k")
    assert not use(folder, 3)
    [added] = use(folder, 9)
    assert set(folder.iterdir()) == {oldest, newest, added}


def test_only_entries_are_deleted(folder, monkeypatch):
    [entry] = use(folder, 3)
    others = {folder / name for name in ("notes", "mine.kernel", f"{entry.name}.0123abcd.tmp")}
    for path in others:
        path.write_text("not an entry")
    monkeypatch.setenv("ATTNC_CACHE_SIZE", "0")
    use(folder, 5)
    assert set(folder.iterdir()) == others


def test_processes_evict_each_others_entries(folder, monkeypatch):
    [entry] = use(folder, 3)
    monkeypatch.setenv("ATTNC_CACHE_SIZE", str(entry.stat().st_size * 3 // 2))
    code = f"""
import attnc, numpy, sys
for factor in sys.argv[1]:
    assert attnc.compile({GRAPH!r}.replace("FACTOR", factor))(numpy.ones(1, "f4")) == int(factor)
"""
    command = [sys.executable, "-W", "error", "-c", code]
    processes = [subprocess.Popen([*command, order]) for order in ("3573", "5735", "7357")]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(list(folder.iterdir())) <= 1


@pytest.mark.parametrize("size", ["-1", "1.5G", "G", "10 M", "1GB", "0x10", "99999999999T"])
def test_a_bad_size_is_refused(folder, monkeypatch, size):
    monkeypatch.setenv("ATTNC_CACHE_SIZE", size)
    with pytest.raises(attnc.CompileError, match=f"ATTNC_CACHE_SIZE is '{size}'; expected a whole"):
        use(folder, 3)
