"""Every numerical check. The tests run them on each target, and so does the GPU bundle."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness import (
    backward,
    chains,
    computed,
    finite_masks,
    forms,
    layers,
    pitfalls,
    quantized,
    recurrence,
    retention,
    tensor_cores,
    wide,
)
from harness.catalog import EXAMPLES, TABLES, VARIANTS
from harness.graphs import Graph, sdpa
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape, lay_out
from harness.variants import Inputs, Variant

# Mask, type, dk, dv.
WIDTHS = [
    ("plain", "f32", 64, 64),
    ("causal", "f32", 64, 64),
    ("bottom_right", "f32", 128, 128),
    ("plain", "f32", 1, 1),
    ("bottom_right", "f32", 4, 6),
    ("causal", "f32", 17, 33),
    ("plain", "f32", 96, 96),
    ("causal", "f32", 256, 255),
    ("plain", "bf16", 64, 64),
    ("causal", "bf16", 128, 128),
    ("bottom_right", "bf16", 256, 256),
    ("causal", "bf16", 192, 128),
    ("plain", "bf16", 96, 96),
    ("bottom_right", "bf16", 7, 5),
    ("causal", "f16", 64, 64),
    ("plain", "f16", 128, 128),
    ("bottom_right", "f16", 40, 72),
]


def draw(sampler: Sampler, variant: Variant, shape: Shape, dtype: str, dk: int, dv: int) -> Problem:
    """Random data in random layouts. One problem in four has large scores."""
    deviation = 30 if sampler.integer(0, 3) == 0 else 1
    kv_heads = shape.heads
    if variant.grouped:
        shape = replace(shape, heads=kv_heads * sampler.integer(1, 4))
    dense = {
        "q": sampler.normal((shape.batch, shape.heads, shape.queries, dk), dtype, deviation),
        "k": sampler.normal((shape.batch, kv_heads, shape.keys, dk), dtype),
        "v": sampler.normal((shape.batch, kv_heads, shape.keys, dv), dtype),
        **variant.extras(sampler, shape),
    }
    arranged = variant.arrange(sampler, dense) if variant.arrange else dense
    layouts = {name: sampler.layout() for name, array in arranged.items() if array.ndim > 1}
    strided_results = sampler.integer(0, 7) == 0
    notes = [f"{name} {layout}" for name, layout in layouts.items() if layout != "dense"]
    notes += [f"{name} {array}" for name, array in dense.items() if array.ndim == 0]
    notes += ["large scores"] * (deviation > 1) + ["strided results"] * strided_results
    return Problem(
        ", ".join([str(shape), *notes]),
        arranged | {name: lay_out(arranged[name], layout) for name, layout in layouts.items()},
        lambda exact: variant.results(variant.evaluate(dense, exact)),
        strided_results,
        largest_score=3 * deviation,
    )


def random_problems(
    variant: Variant, dtype: str, dk: int, dv: int, shapes: Iterable[Shape] | None = None
) -> Callable[[Sampler], Iterator[Problem]]:
    def problems(sampler: Sampler) -> Iterator[Problem]:
        for shape in shapes or sampler.shapes(max(dk, dv)):
            yield draw(sampler, variant, shape, dtype, dk, dv)

    return problems


def variant_check(group: str, variant: Variant, dtype: str, width: int) -> Check:
    graph = variant.graph(dtype, width)
    return Check(f"{group}/{graph.name}", graph, random_problems(variant, dtype, width, width))


def _shape_checks() -> Iterator[Check]:
    for mask, dtype, dk, dv in WIDTHS:
        graph = sdpa(mask, dtype, dk, dv)
        yield Check(f"shapes/{graph.name}", graph, random_problems(VARIANTS[mask], dtype, dk, dv))
    # More tasks than a grid's y and z allow, and more than a chip has multiprocessors.
    large = [Shape(66_000, 1, 2, 3), Shape(9, 11, 300, 333), Shape(1, 1, 2500, 2500)]
    for mask, dtype in [("causal", "f32"), ("plain", "bf16"), ("causal", "f16")]:
        graph = sdpa(mask, dtype, 64)
        problems = random_problems(VARIANTS[mask], dtype, 64, 64, large)
        yield Check(f"large/{graph.name}", graph, problems)


def _share_checks() -> Iterator[Check]:
    """More queries than decoding takes, but too few to fill a GPU without cutting the keys."""
    shapes = [Shape(1, 1, 17, 1700), Shape(1, 2, 50, 300), Shape(1, 1, 9, 280)]
    for name, dtype in [
        ("grouped", "bf16"),
        ("grouped", "f32"),
        ("paged", "bf16"),
        ("documents", "bf16"),
        ("dense_bias", "bf16"),
    ]:
        variant = VARIANTS[name]
        graph = variant.graph(dtype, 64)
        problems = random_problems(variant, dtype, 64, 64, shapes)
        yield Check(f"shares/{graph.name}", graph, problems)


def _draw_mask(kind: str, mask_shape: str, sampler: Sampler, shape: Shape) -> Inputs:
    """Whole blocks hidden, whole blocks visible and speckled ones, as real masks have."""
    full = (shape.batch, shape.heads, shape.queries, shape.keys)
    spec = mask_shape.split("x")
    sizes = [size if s == "?" else 1 for s, size in zip(spec, full[-len(spec) :], strict=True)]
    density = sampler.rng.choice([0, 0.5, 1], [*sizes[:-2], 12, 12])
    blocks = np.ix_(*(np.arange(size) // 128 for size in sizes[-2:]))
    visible = sampler.rng.random(sizes) < density[..., blocks[0], blocks[1]]
    if kind == "boolean":
        return {"mask": visible}
    hidden = sampler.rng.choice(np.array([-np.inf, np.finfo(np.float32).min], np.float32))
    return {"mask": np.where(visible, sampler.normal(tuple(sizes)), hidden)}


def _table_problems(
    variant: Variant, dtype: str, width: int, sampler: Sampler
) -> Iterator[Problem]:
    """A GPU copies rows that start on 16 bytes in other ways, and random ones seldom do."""
    yield from random_problems(variant, dtype, width, width)(sampler)
    for shape in (Shape(1, 2, 40, 144), Shape(1, 1, 3, 80)):
        problem = draw(sampler, variant, shape, dtype, width, width)
        dense = {"mask": np.ascontiguousarray(problem.inputs["mask"])}
        yield replace(problem, inputs={**problem.inputs, **dense})


def _mask_checks() -> Iterator[Check]:
    kinds = {
        "boolean": Variant("boolean", visible=lambda x, b, h, i, j: x["mask"]),
        "additive": Variant("additive", score=lambda x, s, b, h, i, j: s + x["mask"]),
    }
    for kind, dtype, mask_shape in [
        ("boolean", "f32", "?x?x?x?"),
        ("boolean", "f32", "?x1x1x?"),
        ("boolean", "bf16", "?x?"),
        ("additive", "f32", "?x?x?x?"),
        ("additive", "bf16", "1x?x?x?"),
    ]:
        variant = replace(kinds[kind], extras=partial(_draw_mask, kind, mask_shape))
        graph = sdpa(kind, dtype, 64, mask_shape=mask_shape)
        yield Check(f"masks/{graph.name}", graph, partial(_table_problems, variant, dtype, 64))
    graph = TABLES["bias"].graph("bf16", 128)
    yield Check(f"masks/{graph.name}", graph, partial(_table_problems, TABLES["bias"], "bf16", 128))


def _at_rank(
    rank: int, graph: Graph, shapes: list[Shape], dk: int, dv: int, sampler: Sampler
) -> Iterator[Problem]:
    for shape in shapes:
        problem = draw(sampler, VARIANTS["causal"], shape, "f32", dk, dv)
        leading = {2: (), 4: (shape.batch, shape.heads), 5: (2, 3, 2)}[rank]
        inputs = {name: a.reshape(*leading, *a.shape[2:]) for name, a in problem.inputs.items()}
        yield replace(problem, inputs=inputs, expected=partial(graph.evaluate, inputs))


def _graph_checks() -> Iterator[Check]:
    for matrix in ("weights", "dots"):
        graph = sdpa("causal", "f32", 16, 8, also=matrix)
        shapes = [Shape(2, 2, 33, 70), Shape(1, 3, 1, 9), Shape(1, 1, 5, 0)]
        yield Check(f"graphs/{graph.name}", graph, partial(_at_rank, 4, graph, shapes, 16, 8))
    for rank, shapes in [(2, [Shape(1, 1, 70, 90), Shape(1, 1, 1, 5)]), (5, [Shape(6, 2, 9, 40)])]:
        graph = sdpa("causal", "f32", 32, rank=rank)
        yield Check(f"graphs/{graph.name}", graph, partial(_at_rank, rank, graph, shapes, 32, 32))


def all_checks() -> list[Check]:
    examples = [
        variant_check("examples", variant, dtype, 64)
        for variant in EXAMPLES
        for dtype in ("f32", "bf16")
    ]
    return [
        *pitfalls.checks(),
        *chains.checks(),
        *finite_masks.checks(),
        *forms.checks(),
        *computed.checks(),
        *_shape_checks(),
        *_share_checks(),
        *_mask_checks(),
        *_graph_checks(),
        *examples,
        *backward.checks(),
        *layers.checks(),
        *tensor_cores.checks(),
        *quantized.checks(),
        *wide.checks(),
        *retention.checks(),
        *recurrence.checks(),
    ]
