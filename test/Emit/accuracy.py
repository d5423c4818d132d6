"""Measures each elementary function over the floats, against NumPy in a wider type.

An error is counted in units in the last place. It must be within what docs/cpu.md states, and
infinities, NaN and the sign of a zero must be exact. `--stride=1` takes every f32.
"""

# RUN: %python %s --stride=4099
# RUN: %python %s --stride=400009 --dtype=f64
# RUN: %if x86_64 %{ %python %s --stride=40009 --mcpu=x86-64 %}
# RUN: %simulate %python %s --stride=400009 --target=sm_80
# RUN: %simulate %python %s --stride=1000003 --target=sm_80 --dtype=f64

import argparse
import math
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from harness.builder import argument, call
from harness.calls import Call
from harness.devices import Cuda, Host
from harness.graphs import EXAMPLES, Graph

CHUNK = 1 << 20
UNARY = "exp exp2 expm1 log log2 log1p sinh cosh tanh atan asin acos"
UNARY += " sin cos tan log10 cbrt asinh acosh atanh"
ORACLES = {name: getattr(np, name) for name in UNARY.split()}
ORACLES |= {name: np.vectorize(getattr(math, name), [float]) for name in ("erf", "erfc")}
BINARY = {"atan2": np.arctan2, "powf": np.power}
IN_F64 = UNARY.split()[:8]
EDGES = [0, 1e-45, 1e-40, 1.1754944e-38, 1e-7, 0.5, 1, 2, 3, 5, 88.72283, 88.72284, 89.41598]
EDGES += [89.416, 103.9, 127.99999, 128, 149, 150, 709.78, 710.47, 745, 3.4028235e38]
EDGES += [np.inf, np.nan]


def read_bounds(on_gpu):
    """The table's rows are functions, the CPU's error and a GPU's."""
    rows = re.findall(
        r"^\| (`.*`) \| (.*) \| ([\d.]+) \|$", (EXAMPLES.parent / "docs/cpu.md").read_text(), re.M
    )
    return {
        name: float(gpu if on_gpu else cpu)
        for names, cpu, gpu in rows
        for name in re.findall(r"`(\w+)`", names)
        if on_gpu or cpu != "C library"
    }


def graph_of(names, dtype):
    inputs = [argument(name, f"?x{dtype}") for name in "xy"]
    return Graph.of("all", inputs, [call(name, *inputs[: 1 + (name in BINARY)]) for name in names])


def arguments(storage, stride):
    """Pairs of edges, then every `stride`th f32 beside a random partner."""
    edges = np.array([*EDGES, *(-x for x in EDGES)], storage)
    yield (x.ravel() for x in np.meshgrid(edges, edges))
    rng = np.random.default_rng(0)
    for first in range(0, 1 << 32, CHUNK * stride):
        bits = np.arange(first, min(first + CHUNK * stride, 1 << 32), stride).astype(np.uint32)
        x = bits.view(np.float32).astype(storage)
        if storage is np.float64:
            x *= 1 + rng.random(x.size) * 1e-7
        partners = [rng.permutation(x), x * rng.normal(size=x.size), rng.integers(-4, 5, x.size)]
        yield x, np.choose(rng.integers(3, size=x.size), partners).astype(storage)


def errors(result, exact):
    """Infinity counts as the number after the largest."""
    info = np.finfo(result.dtype)
    after = np.ldexp(exact.dtype.type(1), info.maxexp)
    own, rounded = result.astype(exact.dtype).clip(-after, after), exact.astype(result.dtype)
    exponent = np.frexp(abs(exact).clip(info.tiny, info.max))[1]
    error = np.ldexp(abs(own - exact.clip(-after, after)), info.nmant + 1 - exponent)
    is_special = np.isnan(exact) | np.isnan(result) | np.isinf(exact) | (exact == 0)
    agrees = (result == rounded) & (np.signbit(result) == np.signbit(rounded))
    agrees |= np.isnan(exact) & np.isnan(result)
    return np.where(is_special, np.where(agrees, 0, np.inf), error)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, required=True)
    parser.add_argument("--dtype", default="f32", choices=["f32", "f64"])
    parser.add_argument("--only", nargs="+", default=[*ORACLES, *BINARY])
    options, flags = parser.parse_known_args()

    on_gpu = any(flag.startswith("--target=sm") for flag in flags)
    device, bounds = Cuda() if on_gpu else Host(), read_bounds(on_gpu)
    names = [x for x in options.only if x in bounds and (options.dtype == "f32" or x in IN_F64)]
    storage, wide = (
        (np.float32, np.float64) if options.dtype == "f32" else (np.float64, np.longdouble)
    )
    library = folder / "all.so"
    graph_of(names, options.dtype).compile(library, flags)

    worst = dict.fromkeys(names, (0, 0, 0))
    for x, y in arguments(storage, options.stride):
        with device.scope():
            results = Call(device, str(library), "f", [x, y], len(names)).run()
        for name, result in zip(names, results, strict=True):
            operands = (z.astype(wide) for z in ((x, y) if name in BINARY else (x,)))
            error = errors(result, (ORACLES | BINARY)[name](*operands))
            at = error.argmax()
            worst[name] = max(worst[name], (error[at], x[at], y[at]), key=lambda case: case[0])
    for name, (error, x, y) in worst.items():
        print(f"{name}: {error:.2f} of {bounds[name]} at {x}" + f", {y}" * (name in BINARY))
    return int(not names or any(worst[name][0] > bounds[name] for name in names))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, np.errstate(all="ignore"):
        sys.exit(main(Path(scratch)))
