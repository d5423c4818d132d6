# Every case that the installed onnx package has for these operators. None contradicts the
# specification, and none is left out. Up to onnx 1.21 some did, by capping scores after the mask.
# RUN: %pytest %s

import node_cases
import pytest

ALL = node_cases.collect("attention", "groupnormalization", "rmsnormalization", "rotaryembedding")
# The others spell the same models with simpler operators; all-node-cases.py runs them.
CASES = {name: case for name, case in ALL.items() if "_expanded" not in name}


def test_each_operator_has_cases():
    assert len({case.model.graph.node[0].op_type for case in CASES.values()}) == 4


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    case = CASES[name]
    returns_scores = len(case.model.graph.node[0].output) == 4
    flags = [] if returns_scores else ["--require-fusion"]
    for got, expected in node_cases.run(case, tmp_path, *flags):
        node_cases.compare(case, got, expected)
