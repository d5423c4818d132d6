"""Compiles kernels into a bundle; `python3 BUNDLE` then checks and times them on a GPU."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from bench.gpu_cases import GPU_CASES
from bundle import manifest
from bundle.candidates import RIVALS, TARGETS, is_wanted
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
        shutil.unpack_archive(bundle / "kernels.tar.xz", bundle)
    sys.path.insert(0, str(bundle / "tools"))

    from bundle.run import main

    sys.exit(main(bundle))
"""


def plan(graphs: dict[str, Graph]) -> Iterator[Kernel]:
    """Graphs that differ in name alone share a library, under the first one's name."""
    checks = bundled_checks().values()
    firsts = {replace(graph, name=""): name for name, graph in reversed(graphs.items())}

    def first_of(graph: Graph) -> str:
        return firsts[replace(graph, name="")]

    def kernel(target: str, schedule: str, name: str, cases: str = "") -> Kernel:
        stem = "-".join(re.findall(r"\w+", f"{target} {schedule}"))
        return Kernel(
            target,
            schedule,
            name,
            f"kernels/{stem}-{name}.so",
            [check.name for check in checks if first_of(check.graph) == name],
            [case for case, graph in timed if graph == name and re.search(cases, case)],
        )

    timed = [(case.name, first_of(case.graph)) for case in GPU_CASES]
    names = [name for name, graph in graphs.items() if first_of(graph) == name]
    for target in TARGETS:
        for own in (kernel(target, "", name) for name in names):
            if is_wanted(target, graphs[own.graph], own.checks):
                yield own
    for rival in RIVALS:
        for name in dict.fromkeys(graph for case, graph in timed if re.search(rival.cases, case)):
            yield kernel(rival.target, rival.schedule, name, rival.cases)


def keep_for_hopper(kernels: list[Kernel]) -> list[Kernel]:
    """sm_80 stays where sm_90a has no kernel, and in the checks of shapes and masks."""
    newer = {kernel.graph for kernel in kernels if kernel.target == "sm_90a"}
    return [
        kernel
        for kernel in kernels
        if kernel.target == "sm_90a"
        or kernel.graph not in newer
        or (not kernel.schedule and any(x.startswith(("shapes/", "masks/")) for x in kernel.checks))
    ]


def find_facts(graph: Graph, target: str) -> str:
    command = [str(shutil.which("attn-compile")), "-", f"--target={target}", "--explain"]
    # With no PATH it finds no ptxas, which would take most of its time.
    environment = os.environ | {"PATH": ""}
    text = subprocess.check_output(command, input=graph.text, text=True, env=environment)
    [facts] = re.findall(r"^  facts +(.*)", text, re.MULTILINE)
    return str(facts)


def compile_kernel(kernel: Kernel, graph: Graph, bundle: Path) -> Kernel:
    # The launcher must run on whatever processor stands beside the GPU.
    flags = [f"--target={kernel.target}", f"--schedule={kernel.schedule}", "--mcpu=generic"]
    try:
        graph.compile(bundle / kernel.library, flags)
    except CompileError as error:
        print(f"{kernel.label} {kernel.graph}: {str(error)[:600]}", file=sys.stderr)
        return replace(kernel, error=str(error).splitlines()[0])
    (bundle / kernel.library).with_suffix(".h").unlink()
    return replace(kernel, facts=find_facts(graph, kernel.target)) if kernel.schedule else kernel


def pack(folder: Path, archive: Path) -> None:
    """Libraries have much in common, so they are compressed as one file."""
    with tarfile.open(folder / "kernels.tar.xz", "w:xz") as kernels:
        kernels.add(folder / "kernels", "kernels")
    shutil.rmtree(folder / "kernels")
    shutil.make_archive(str(archive.with_suffix("")), "zip", folder)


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
    kernels = list(plan(graphs))
    kernels = manifest.select(keep_for_hopper(kernels) if options.hopper else kernels, options)
    lay_out(folder)
    print(f"compiling {len(kernels)} kernels", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        built = list(pool.map(lambda k: compile_kernel(k, graphs[k.graph], folder), kernels))
    manifest.save(built, folder)
    return built


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-bundle", description=__doc__)
    parser.add_argument("bundle", type=Path, help="a folder, or the far smaller NAME.zip")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compiles at a time")
    parser.add_argument("--hopper", action="store_true", help="leave out what is for older chips")
    manifest.add_filters(parser)
    options = parser.parse_args()

    bundle = options.bundle
    if bundle.suffix == ".zip":
        with tempfile.TemporaryDirectory() as scratch:
            built = build(Path(scratch), options)
            pack(Path(scratch), bundle)
    else:
        built = build(bundle, options)

    failed = sum(bool(kernel.error) for kernel in built)
    size = sum(file.stat().st_size for file in [bundle, *bundle.rglob("*")]) / 2**20
    print(f"{len(built) - failed} compiled, {failed} failed, {size:.1f} MiB")
    print(f"on a machine with a GPU, run: python3 {bundle}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
