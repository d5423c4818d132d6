"""Times attention beside its peers over a grid of lengths and widths, and draws a chart."""

import argparse
import itertools
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch

from bench.cases import Case, names_among
from bench.contest import Contest, Result, add_contest_options, counts, describe_machine
from bench.tables import markdown
from bench.workload import Workload
from harness.catalog import VARIANTS
from harness.graphs import CompileError
from harness.sampling import Shape

MASKS = ["plain", "causal"]
#: By mask, length and width.
Grid = dict[tuple[str, int, int], Result]


def _case(mask: str, length: int, width: int, options: argparse.Namespace) -> Case:
    """Fewer heads keep long cases affordable, but every thread has one."""
    heads = max(min(4096 // length, 8), options.threads)
    shape = Shape(1, heads, length, length)
    return Case(f"{mask}-{length}x{width}", VARIANTS[mask], shape, width, options.dtype)


def _share(result: Result) -> float:
    return result.rate / result.limit


def _cell(result: Result) -> str:
    if not (ratio := result.speedup):
        return f"{_share(result):.0%}"
    text = f"{ratio:.2f} · {_share(result):.0%}"
    return f"**{text}**" if ratio < 1 else text


def show(grid: Grid, options: argparse.Namespace) -> None:
    print(describe_machine())
    print("\nEach cell is the fastest peer's time over ours, and our share of the FMA limit.")
    for mask in options.masks:
        rows = [
            [str(length), *(_cell(grid[mask, length, width]) for width in options.widths)]
            for length in options.lengths
        ]
        print(f"\n{markdown([mask, *(f'd = {width}' for width in options.widths)], rows)}")
    if ratios := [result.speedup for result in grid.values() if result.speedup]:
        peers = Counter(result.fastest_peer for result in grid.values()).most_common()
        print(
            f"\nOf {len(ratios)} points, {sum(ratio < 1 for ratio in ratios)} are losses."
            f" The least ratio is {min(ratios):.2f}, and the geometric mean is"
            f" {statistics.geometric_mean(ratios):.2f}."
            f" The fastest peer: {', '.join(f'{peer} at {n}' for peer, n in peers)}."
        )


def draw(grid: Grid, options: argparse.Namespace) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, len(options.masks), sharex=True, sharey="row", squeeze=False)
    for mask, (ratios, shares) in zip(options.masks, panels.T, strict=True):
        for width in options.widths:
            results = [grid[mask, length, width] for length in options.lengths]
            ratios.plot(options.lengths, [r.speedup for r in results], label=f"d = {width}")
            shares.plot(options.lengths, [100 * _share(r) for r in results])
        ratios.axhline(1, color="black", linewidth=1)
        ratios.set(title=mask, xscale="log")
        shares.set(xlabel="tokens", ylim=(0, 100))
        shares.set_xticks(options.lengths, map(str, options.lengths), rotation=60)
        shares.minorticks_off()
    panels[0, 0].set(ylabel="fastest peer's time over ours", ylim=(0, None))
    panels[1, 0].set(ylabel="% of the FMA limit")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attnc"}):
        figure.savefig(options.chart, metadata={"Date": None})


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench sweep", description=__doc__)
    add = parser.add_argument
    add("--lengths", type=counts, default="16,33,77,128,255,512,1025,2048,4096,16384")
    add("--widths", type=counts, default="32,64,72,80,96,128,256")
    add("--masks", type=names_among(MASKS), default=MASKS, help=",".join(MASKS))
    add("--dtype", choices=["f32", "bf16", "f16"], default="f32")
    add("--threads", type=int, default=1)
    add("--chart", type=Path, help="an SVG or PNG file to draw into")
    add_contest_options(parser, iree_gflop=0.2)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if not options.masks or min(options.rounds, options.threads) < 1:
        raise SystemExit("error: the options leave nothing to do")
    warnings.simplefilter("ignore")
    grid: Grid = {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        contest = Contest(options, Path(folder))
        for point in itertools.product(options.masks, options.lengths, options.widths):
            case = _case(*point, options)
            try:
                grid[point] = contest.measure(Workload(case, "cpu"), options.threads)
            except CompileError as error:
                raise SystemExit(str(error)) from error
            print(case.name, _cell(grid[point]), grid[point].fastest_peer or "", file=sys.stderr)
    show(grid, options)
    if options.chart:
        draw(grid, options)


if __name__ == "__main__":
    main()
