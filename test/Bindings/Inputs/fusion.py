"""A plugin under which a kernel that would store its scores fails to compile."""

import pytest

import attnc


@pytest.fixture(autouse=True)
def must_fuse(monkeypatch):
    def compile(graph, compile=attnc.compile, **options):
        # An attention in f64 never fuses.
        is_wide = 'xf64> {attn.name = "query"}' in graph
        return compile(graph, **options | {"require_fusion": not is_wide})

    monkeypatch.setattr(attnc, "compile", compile)
