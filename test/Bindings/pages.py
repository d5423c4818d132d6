# RUN: %pytest %s
"""Runs the Python examples of the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    example
    for page in (
        "README.md",
        "docs/python.md",
        "docs/pytorch.md",
        "docs/recurrence.md",
        "docs/training.md",
    )
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
]


@pytest.mark.parametrize("index", range(max(len(EXAMPLES), 3)))
def test_example(index, monkeypatch):
    if "torch" in EXAMPLES[index]:
        pytest.importorskip("torch")
    monkeypatch.chdir(ROOT)
    exec(EXAMPLES[index], {})
