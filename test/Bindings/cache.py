# RUN: %pytest %s
import subprocess
import sys

import numpy as np
import pytest
from samples import SCALE

import attnc


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(graph=SCALE, **options):
    return attnc.compile(graph, **options)(np.full((1, 1), 2, np.float32), 3).item()


def test_the_key_is_the_graph_and_the_target(folder):
    assert run() == 6
    [entry] = folder.iterdir()
    written = entry.stat().st_ino
    assert run("// A comment changes nothing." + SCALE) == 6
    assert [path.stat().st_ino for path in folder.iterdir()] == [written]
    assert run(SCALE.replace("by %factor", "by 5.0")) == 10
    attnc.compile(SCALE, target="sm_80")
    assert len(list(folder.iterdir())) == 3
    assert folder.stat().st_mode & 0o077 == 0


def test_a_damaged_entry_is_rebuilt(folder):
    run(SCALE.replace("by %factor", "by 5.0"))
    [other] = folder.iterdir()
    run()
    [entry] = set(folder.iterdir()) - {other}
    good = entry.read_bytes()
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    for damaged in (b"", good[:-1], flipped, other.read_bytes()):
        entry.write_bytes(damaged)
        assert run() == 6
        assert entry.read_bytes() == good


def test_processes_fill_it_at_once(folder):
    code = f"import attnc, numpy; print(attnc.compile({SCALE!r})(numpy.ones((1, 1), 'f4'), 3))"
    command = [sys.executable, "-W", "error", "-c", code]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == [b"[[3.]]\n"] * 3
    assert [path.suffix for path in folder.iterdir()] == [".kernel"]
    assert subprocess.check_output(command) == b"[[3.]]\n"


def test_without_a_cache(folder):
    assert run(cache=False) == 6
    assert not folder.exists()
    folder.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="the kernel is not cached"):
        assert run() == 6
