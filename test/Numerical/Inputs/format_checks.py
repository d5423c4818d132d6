"""Conversions of fp8, and quantising to each format, are exact on one target."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from numerical import build, open_target

from harness import formats
from harness.arrays import STORAGE, load, store
from harness.builder import argument, call, constant
from harness.calls import Call
from harness.graphs import Graph
from harness.quantized import SCHEMES, TENSOR, Scheme, draw

FLOAT8 = {"f8E4M3FN": ml_dtypes.float8_e4m3fn, "f8E5M2": ml_dtypes.float8_e5m2}
CODES = np.arange(256, dtype=np.uint8)


def require_equal(result, expected, name):
    with np.errstate(invalid="ignore"):
        result, expected = (load(x).astype(np.float64) for x in (result, expected))
    np.testing.assert_array_equal(result, expected, name)
    assert (np.signbit(result) == np.signbit(expected))[expected == 0].all(), name


def around_ties(dtype):
    """Each fp8, each tie between two, and their neighbours in `dtype`."""
    steps = np.abs([CODES.view(own).astype(np.float64) for own in FLOAT8.values()])
    ties = (steps[:, 1:] + steps[:, :-1]) / 2
    x = np.concatenate([steps.ravel(), ties.ravel(), [464, 61440, 1e30, 1e-40]]).astype(dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    return np.concatenate([x, -x])


def conversions():
    """Only the harness rounds f64 once. On f32 it must agree with ml_dtypes."""
    wide = {"f32": np.float32, "f16": np.float16, "f64": np.float64}
    inputs = {argument(name, f"?x{name}"): around_ties(own) for name, own in wide.items()}
    floats, scalar, cases = dict(inputs), argument("scalar", "f32"), {}
    inputs[scalar] = np.array(-0.3, np.float32)
    for name, own in FLOAT8.items():
        small, numbers = argument(name, f"256x{name}"), CODES.view(own).astype(np.float32)
        inputs[small] = CODES.view(STORAGE[name])
        cases |= {small.to(dtype): numbers for dtype in ("f16", "bf16", "f32", "f64")}
        cases |= {x.to(name): store(array, name) for x, array in floats.items()}
        singles = around_ties(np.float32)
        require_equal(store(singles, name), singles.astype(own), "the harness")
        cases[next(iter(floats)).to(name).to("f32")] = singles.astype(own)
        cases[scalar.to(name).to("f32")] = inputs[scalar].astype(own)
        factors = np.roll(numbers, 50)
        cases[call("absf", small * constant(factors, name))] = abs(numbers * factors).astype(own)
    return inputs, cases


def quantizing(half):
    """An emulator takes too few arguments for all the schemes at once."""
    rng = np.random.default_rng(0)
    array = draw(rng, (2, 3, 8, 64))
    array[0, 0, 0] = 0
    array[0, 0, 1] = rng.integers(-254, 255, 64) / 2
    array[0, 0, 1, [3, 9, 40]] = [-127, 127, 127]
    array[0, 0, 2] = np.abs(array[0, 0, 2]) * 1e-7
    array[0, 0, 3] = rng.integers(-16, 17, 64) / 2
    array[1, 2, 7, 5] = np.nan
    x, step = argument("x", "?x3x?x64xf32"), argument("step", "f32")
    shift = argument("shift", "2xf32")
    inputs = {x: array, step: np.array(0.5, np.float32), shift: np.float32([2.25, -1])}
    schemes = [scheme for scheme in SCHEMES.values() if scheme.block != TENSOR]
    results = []
    for scheme in [*schemes, Scheme("int4", (4, 1), "f32", "i8")][half::2]:
        # The bits of a NaN among bytes are not fixed.
        own = call("maxnumf", x, -200) if not scheme.block else x
        parts = scheme.quantize(own)
        results += [*parts, scheme.dequantize(parts, "f32")]
    results += [formats.quantize(name, x, step) for name in [*formats.RANGES][half::2]]
    results.append(formats.quantize("int8", x, step, shift))
    arrays = {x.key: array for x, array in inputs.items()}
    expected = Graph.of("", list(inputs), results).evaluate(arrays, exact=False)
    return inputs, dict(zip(results, expected, strict=True))


def main(folder, target, *only):
    device, flags, _ = open_target(target, folder)
    makers = {
        "conversions": conversions,
        "first": partial(quantizing, 0),
        "second": partial(quantizing, 1),
    }
    for name in only or makers:
        with np.errstate(all="ignore"):
            inputs, cases = makers[name]()
        library = folder / f"{name}.so"
        build(target, Graph.of("", list(inputs), list(cases)), library, flags)
        with device.scope():
            results = Call(device, str(library), "f", list(inputs.values()), len(cases)).run()
        for result, (value, expected) in zip(results, cases.items(), strict=True):
            require_equal(result, expected, value.text or value.operands[0].text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
