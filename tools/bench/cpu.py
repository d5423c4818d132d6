"""Times the CPU kernels beside PyTorch, FlexAttention, ONNX Runtime, OpenVINO, llama.cpp and IREE.

Every contender's result is checked first. Prints Markdown.
"""

import argparse
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from bench.cases import CPU_PEERS, cpu_cases, layer_cases, names_among, regex
from bench.contest import (
    LIMIT,
    OURS,
    Contest,
    Result,
    add_contest_options,
    counts,
    describe_machine,
)
from bench.layers import measure_layers
from bench.retention import measure_retention, retention_cases
from bench.tables import markdown
from bench.workload import Workload
from harness.graphs import CompileError

RELATED = [("paged", "decode"), ("window-10x", "window"), ("padded-window-10x", "padded-window")]


def row(result: Result, columns: list[str], one_thread: Result | None) -> list[str]:
    times = [result.seconds.get(name) for name in columns]
    unit = "GB/s" if result.case.memory_bound_on_cpu else "GFLOP/s"
    return [
        result.case.name,
        *(f"{seconds * 1e3:#.3g}".rstrip(".") if seconds else "" for seconds in times),
        f"{ratio:.2f}" if (ratio := result.speedup) else "",
        f"{result.rate / result.limit:.0%} of {result.limit:.0f} {unit}",
        *([f"{one_thread.seconds[OURS] / result.seconds[OURS]:.2f}"] if one_thread else []),
    ]


def show(results: list[Result], dtype: str, threads: int) -> None:
    chosen = [r for r in results if (r.case.dtype, r.threads) == (dtype, threads)]
    alone = {r.case.name: r for r in results if r.case.dtype == dtype and r.threads == 1 < threads}
    names = dict.fromkeys(name for result in chosen for name in result.seconds if name != LIMIT)
    columns = sorted(names, key=lambda name: CPU_PEERS.index(name) if name in CPU_PEERS else -1)
    header = ["case", *columns, "peer / attnc", "share of the limit"]
    header += ["over 1 thread"] * bool(alone)
    print(f"\n### {dtype}, {threads} thread{'s' * (threads > 1)}: milliseconds\n")
    print(markdown(header, [row(r, columns, alone.get(r.case.name)) for r in chosen]))

    prefill = [r.speedup for r in chosen if r.case.name in ("bert", "vit", "gpt2", "llama")]
    if len(ratios := [ratio for ratio in prefill if ratio]) == 4:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean over bert, vit, gpt2 and llama: {mean:.2f}.")
    ours = {result.case.name: result.seconds[OURS] for result in chosen}
    if pairs := [f"{a} / {b} {ours[a] / ours[b]:.2f}" for a, b in RELATED if {a, b} <= set(ours)]:
        print(f"\nRatios of our own times: {', '.join(pairs)}.")
    if spellings := [f"{r.case.name} {r.ort_spelling}" for r in chosen if r.ort_spelling]:
        print(f"\nONNX Runtime's fastest spellings: {', '.join(spellings)}.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    add = parser.add_argument
    add("--filter", type=regex, default="", help="only cases named so")
    add("--dtypes", type=names_among(["f32", "bf16", "f16"]), default="f32,bf16")
    add("--threads", type=counts, default="1,2")
    add_contest_options(parser, iree_gflop=4)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    cases = [
        c for dtype in options.dtypes for c in cpu_cases(dtype) if options.filter.search(c.name)
    ]
    layers = [c for t in options.dtypes for c in layer_cases(t) if options.filter.search(c.name)]
    retentions = [
        c
        for dtype in options.dtypes
        for c in retention_cases(dtype)
        if options.filter.search(c.name)
    ]
    if not (cases or layers or retentions) or options.rounds < 1:
        raise SystemExit("error: the options leave nothing to do")
    warnings.simplefilter("ignore")
    results = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        contest = Contest(options, Path(folder))
        for case in cases:
            print(f"{case.name} {case.dtype}", file=sys.stderr, flush=True)
            work = Workload(case, "cpu")
            try:
                results += [contest.measure(work, threads) for threads in options.threads]
            except CompileError as error:
                raise SystemExit(str(error)) from error
        layer_table = measure_layers(layers, options, Path(folder), contest.limits.multiply)
        retention_table = measure_retention(retentions, options, Path(folder))
    print(describe_machine())
    for dtype in options.dtypes if cases else []:
        for threads in options.threads:
            show(results, dtype, threads)
    if layers:
        print(f"\n### Whole layers: milliseconds\n\n{layer_table}")
    if retentions:
        print(f"\n### Retention: milliseconds\n\n{retention_table}")


if __name__ == "__main__":
    main()
