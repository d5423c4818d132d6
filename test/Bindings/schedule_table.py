"""A table of schedules, as an option and from the environment. Both go through the C API."""

# RUN: %pytest %s

import pytest

import attnc
from harness.graphs import sdpa

GRAPH = sdpa("plain", "f16", 16).text


def test_table(tmp_path, monkeypatch):
    table = tmp_path / "tuned"
    table.write_text("sm_80 f16 16x16: key_tile=48\n")
    monkeypatch.setenv("ATTNC_GPU_SCHEDULE", str(table))
    assert "key_tile = 48" in attnc.compile(GRAPH, target="sm_80", cache=False).ir("tiled")
    with pytest.raises(attnc.CompileError, match="is for sm_80, and the target is sm_90a"):
        attnc.compile(GRAPH, target="sm_90a")
    assert attnc.compile(GRAPH).target == "cpu"
    with pytest.raises(attnc.CompileError, match="is for sm_80, and the target is cpu"):
        attnc.compile(GRAPH, schedule=str(table))
