# ONNX models through the Python package.
# REQUIRES: python-package
# RUN: %preload PYTHONPATH=%{build}/python:%root/tools:%S/Inputs %pytest %s

import numpy as np
import pytest
from models import parse, save

import attnc


def test_default_values_and_unsigned_bytes(tmp_path):
    text = "g (uint8[n] w, uint8[n] x) => (uint8[] y) { y = Add(x, w) }"
    kernel = attnc.compile(save(parse(text, w=np.uint8([1, 2])), tmp_path), cache=False)
    assert kernel.inputs == (attnc.Parameter("x", "uint8", (None,), False),)
    x = np.uint8([200, 255])
    np.testing.assert_array_equal(kernel(x), np.uint8([201, 1]), strict=True)
    np.testing.assert_array_equal(kernel(x, w=x), np.uint8([144, 254]), strict=True)
    with pytest.raises(TypeError, match="takes x; got 1 by position, v"):
        kernel(x, v=x)
    with pytest.raises(ValueError, match="input 'x' has dtype i8; expected u8"):
        kernel(x.view(np.int8))
