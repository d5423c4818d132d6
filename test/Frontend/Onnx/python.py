# ONNX models through the Python package.
# REQUIRES: python-package
# RUN: %preload PYTHONPATH=%{build}/python:%root/tools:%S/Inputs %pytest %s

import gc
from pathlib import Path

import numpy as np
import pytest
from models import assert_close, parse, save, tool
from runtime import model_of, normal, run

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


def projection(folder, weights):
    return save(model_of("float[n,40] x", "y", "y = MatMul(x, w)", w=weights), folder)


def test_weights_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))
    file, x, first, second = tmp_path / "w.safetensors", normal(3, 40), *normal(2, 40, 64)

    def check(weights):
        kernel = attnc.compile(projection(tmp_path, weights), weights=file)
        assert_close(kernel(x), x @ weights)
        return kernel

    kernel, written = check(first), file.stat().st_ino
    assert str(file) in Path("/proc/self/maps").read_text()
    assert "attn.product" in kernel.ir("fused")
    check(first)
    assert file.stat().st_ino == written, "the cached kernel takes the file as it is"
    # Other weights replace the file. The old kernel keeps its own, and its entry is made again.
    check(second)
    assert_close(kernel(x), x @ first)
    check(first)
    del kernel
    gc.collect()
    assert str(file) not in Path("/proc/self/maps").read_text()

    file.write_bytes(b"someone else's")
    with pytest.raises(attnc.CompileError, match="did not write the file that is there"):
        check(first)


def test_attn_run_with_weights_in_a_file(tmp_path):
    x, weights, file = normal(3, 40), normal(40, 64), tmp_path / "w.safetensors"
    np.save(tmp_path / "x.npy", x)
    flags = ["-i", tmp_path / "x.npy", "-o", tmp_path, f"--weights={file}"]
    tool("attn-run", projection(tmp_path, weights), *flags)
    assert_close(np.load(tmp_path / "y.npy"), x @ weights)
    assert file.stat().st_size > weights.nbytes


def test_a_decoder_keeps_its_caches(tmp_path):
    body = 'y, present_0, present_1 = Attention<is_causal=1>(x, x, x, "", past_0, past_1)'
    inputs = "float[m,2,n,16] x, float[m,2,p,16] past_0, float[m,2,p,16] past_1"
    model = model_of(inputs, "y present_0 present_1", body)
    decoder = attnc.Decoder(attnc.compile(save(model, tmp_path), cache=False), capacity=8)
    for batch in (2, 3):
        x, empty = normal(batch, 2, 8, 16), normal(batch, 2, 0, 16)
        expected = run(model, {"x": x, "past_0": empty, "past_1": empty})["y"]
        decoder.truncate()
        for start, end in [(0, 5), (5, 6), (6, 8), (4, 7)]:
            decoder.truncate(start)
            assert_close(decoder(x=x[:, :, start:end]), expected[:, :, start:end])
    with pytest.raises(ValueError, match="9 tokens exceed the capacity of 8"):
        decoder(x=x[:, :, :2])
    assert decoder.length == 7
    with pytest.raises(TypeError, match="takes x; got z"):
        decoder(z=x)
