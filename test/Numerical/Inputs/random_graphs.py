"""Compiles random graphs for one target, and compares them with NumPy on random sizes and strides.

Buffers lie between guard pages, and outputs are poisoned. A failure prints the seed, and
`--show` prints that seed's graph.

The run fails if its seeds leave out a pair of features. `--cover` runs only as many of them as have
every pair, and `--part` only some of those.
"""

import argparse
import faulthandler
import sys
import tempfile
from functools import partial
from pathlib import Path

import features
import numpy as np
from numerical import TARGETS, build, open_target
from passes import Passes
from recipes import Recipe

from harness.abi import KernelError
from harness.arrays import EPSILON, load
from harness.builder import evaluate
from harness.calls import Call
from harness.devices import Host
from harness.graphs import CompileError
from harness.scratch import refuse_each_allocation


def restride(rng, array):
    """The same numbers, with their axes in another order, backwards or with gaps."""
    if array.ndim == 0 or rng.random() < 0.7:
        return array
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = rng.choice([1, 1, -1, 2], array.ndim)
    memory = np.zeros((np.array(array.shape) * abs(steps))[order], array.dtype)
    view = memory.transpose(np.argsort(order))[tuple(np.s_[::step] for step in steps)]
    view[...] = array
    return view


def compare(recipe, result, exact, unfused, least_scale=1):
    """Looser than the rule for one attention: errors add up over a layer, and some are few."""
    assert result.shape == exact.shape, f"shape {result.shape}, expected {exact.shape}"
    finite = np.isfinite(exact)
    scale = np.abs(exact).max(where=finite, initial=least_scale)
    allowed = 4 * np.abs(unfused[finite] - exact[finite]).max(initial=0)
    allowed += (2 * EPSILON[recipe.dtype] + 64 * EPSILON["f32"]) * scale
    assert allowed < scale, "the unfused graph is too far off for the case to prove anything"
    np.testing.assert_allclose(load(result), exact, rtol=0, atol=allowed, equal_nan=False)


def draw_problem(recipe, rng, problem):
    sizes = recipe.draw_sizes(rng, problem)
    arrays = {
        x.key: np.asarray(draw(rng, [sizes.get(n, n) for n in x.shape]))
        for x, draw in recipe.inputs.items()
    }
    return sizes, arrays


def solve_backward(recipe, passes, rng, problem, threads):
    from autograd import run_passes

    sizes, arrays = draw_problem(recipe, rng, problem)
    expected = [recipe.graph.evaluate(arrays, exact) for exact in (True, False)]
    name = "the results"
    try:
        results, gradients = run_passes(
            passes, recipe.inputs, recipe.results, arrays, rng, threads, restride
        )
        for case in zip(results, *expected, strict=True):
            compare(recipe, *case)
        # The gradient of a bias of keys cancels to 0, and so has no scale of its own.
        peaks = {x: np.abs(exact).max(initial=0) for x, (_, exact, _) in gradients.items()}
        for name, peak in peaks.items():
            compare(recipe, *gradients[name], max(1, *peaks.values()) if peak < 1e-9 else 1)
    except (AssertionError, KernelError) as error:
        raise AssertionError(f"{sizes}: {name}: {error}") from error


def adopt_quantized(recipe, arrays, results):
    """The inputs and what the kernel has quantised, which must be within a step of the oracle's."""
    ours = dict(zip(recipe.results, results, strict=True))
    given = dict(arrays)
    for floats, parts in recipe.requantized.items():
        own = {x.key: ours[x] for x in parts}
        found, right = (evaluate([floats], x, exact=False)[0] for x in (given | own, given))
        step = np.abs(right).max(initial=0) / 4
        np.testing.assert_allclose(found, right, rtol=0, atol=step, equal_nan=False)
        given |= own
    return given


def solve(recipe, device, library, rng, problem, threads):
    sizes, arrays = draw_problem(recipe, rng, problem)
    inputs = [restride(rng, array) for array in arrays.values()]
    try:
        with device.scope():
            call = Call(device, library, "f", inputs, len(recipe.results), rng.random() < 0.2)
            first, *others = map(call.run, threads)
            if isinstance(device, Host) and rng.random() < 0.2:
                refuse_each_allocation(lambda c: device.call(library, "f", [c, *call.tensors]), 2)
        given = adopt_quantized(recipe, arrays, first)
        expected = [recipe.graph.evaluate(given, exact) for exact in (True, False)]
        for case in zip(first, *expected, strict=True):
            compare(recipe, *case)
        for other in others:
            assert [x.tobytes() for x in first] == [x.tobytes() for x in other], "the bits vary"
    except (AssertionError, KernelError) as error:
        raise AssertionError(f"{sizes}: {error}") from error


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help=TARGETS)
    parser.add_argument("--first", type=int, default=0, help="the first graph's seed")
    parser.add_argument("--graphs", type=int, default=500)
    parser.add_argument("--cover", action="store_true")
    parser.add_argument("--part", type=int, help="how many of the graphs to run")
    parser.add_argument("--features", nargs="+", choices=features.FEATURES, help="for every graph")
    parser.add_argument("--problems", type=int, default=5, help="for each graph")
    parser.add_argument("--gradient", action="store_true", help="check gradients, with PyTorch")
    parser.add_argument("--show", action="store_true")
    options = parser.parse_args()

    seeds = range(options.first, options.first + options.graphs)
    if missing := not options.features and features.missing_pairs(seeds):
        sys.exit(f"{len(missing)} pairs were never drawn: {', '.join(missing[:10])}")
    device, flags, _ = open_target(options.target, folder)
    threads = [1, 3] if options.target == "cpu" else [1]
    failures = 0
    for seed in (features.cover(seeds) if options.cover else seeds)[: options.part]:
        drawn = set(options.features or features.draw(seed))
        # The oracle of gradients has no quantised numbers.
        recipe = Recipe(seed, drawn - set(features.QUANTIZED) if options.gradient else drawn)
        library = folder / f"{seed}.so"
        if options.show:
            print(recipe.graph.text)
            continue
        print(f"seed {seed} ({' '.join(sorted(recipe.features))})", end=": ", flush=True)
        try:
            if options.gradient:
                passes = Passes(options.target, device, recipe.graph, library, flags)
                check = partial(solve_backward, recipe, passes)
            else:
                build(options.target, recipe.graph, library, flags)
                check = partial(solve, recipe, device, str(library))
            for problem in range(options.problems):
                check(np.random.default_rng([seed, problem]), problem, threads)
            print("passed")
        except (AssertionError, CompileError) as error:
            failures += 1
            print("FAILED:", " ".join(str(error).split())[:600])
    return int(failures > 0)


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
