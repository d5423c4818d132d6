"""Compiles kernels into a bundle; `python3 BUNDLE` then checks and times them on a GPU."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from bench.cases import GPU_CASES
from bundle import manifest
from bundle.candidates import CANDIDATES
from bundle.jobs import bundled_checks
from bundle.manifest import Kernel
from harness.graphs import EXAMPLES, CompileError, Graph

TOOLS = Path(__file__).resolve().parents[1]

MAIN = """\
import shutil
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as scratch:
    bundle = Path(__file__).resolve().parent
    if bundle.is_file():
        shutil.unpack_archive(bundle, scratch)
        bundle = Path(scratch)
    sys.path.insert(0, str(bundle / "tools"))

    from bundle.run import main

    sys.exit(main(bundle))
"""


def plan(graphs: dict[str, Graph]) -> Iterator[Kernel]:
    checks = bundled_checks().values()
    for candidate in CANDIDATES:
        stem = "-".join(re.findall(r"\w+", f"{candidate.target} {candidate.schedule}"))
        for name in filter(re.compile(candidate.graphs).search, graphs):
            cases = [case.name for case in GPU_CASES if case.graph.name == name]
            if cases or not candidate.schedule:
                yield Kernel(
                    candidate.label,
                    candidate.target,
                    candidate.schedule,
                    name,
                    f"kernels/{stem}-{name}.so",
                    [check.name for check in checks if check.graph.name == name],
                    cases,
                )


def compile_kernel(kernel: Kernel, graph: Graph, bundle: Path) -> Kernel:
    # The launcher must run on whatever processor stands beside the GPU.
    flags = [f"--target={kernel.target}", f"--schedule={kernel.schedule}", "--mcpu=generic"]
    try:
        graph.compile(bundle / kernel.library, flags)
    except CompileError as error:
        print(f"{kernel.label} {kernel.graph}: {str(error)[:600]}", file=sys.stderr)
        return replace(kernel, error=str(error).splitlines()[0])
    return kernel


def lay_out(bundle: Path) -> None:
    """Copies the runner, in place of an earlier bundle's."""
    is_bundle = (bundle / "__main__.py").exists() and (bundle / "tools/bundle").exists()
    if bundle.exists() and not is_bundle and (bundle.is_file() or any(bundle.iterdir())):
        raise SystemExit(f"error: {bundle} is neither empty nor a bundle")
    for folder in ("kernels", "tools", "examples"):
        shutil.rmtree(bundle / folder, ignore_errors=True)
    (bundle / "kernels").mkdir(parents=True)
    for source in (TOOLS / "bench", TOOLS / "bundle", TOOLS / "harness", EXAMPLES):
        copy = bundle / source.relative_to(TOOLS.parent)
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (bundle / "__main__.py").write_text(MAIN)


def build(folder: Path, options: argparse.Namespace) -> list[Kernel]:
    graphs = {check.graph.name: check.graph for check in bundled_checks().values()}
    graphs |= {case.graph.name: case.graph for case in GPU_CASES}
    kernels = manifest.select(list(plan(graphs)), options)
    lay_out(folder)
    print(f"compiling {len(kernels)} kernels", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        built = list(pool.map(lambda k: compile_kernel(k, graphs[k.graph], folder), kernels))
    manifest.save(built, folder)
    return built


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-bundle", description=__doc__)
    parser.add_argument("bundle", type=Path, help="a folder, or NAME.zip at a fifth of the size")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compiles at a time")
    manifest.add_filters(parser)
    options = parser.parse_args()

    bundle = options.bundle
    if bundle.suffix == ".zip":
        with tempfile.TemporaryDirectory() as scratch:
            built = build(Path(scratch), options)
            shutil.make_archive(str(bundle.with_suffix("")), "zip", scratch)
    else:
        built = build(bundle, options)

    failed = sum(bool(kernel.error) for kernel in built)
    size = sum(file.stat().st_size for file in [bundle, *bundle.rglob("*")]) / 2**20
    print(f"{len(built) - failed} compiled, {failed} failed, {size:.1f} MiB")
    print(f"on a machine with a GPU, run: python3 {bundle}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
