"""Packs a build of the target AttnWheel into a manylinux wheel. `tools/dev wheel` runs this."""

import argparse
import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core.build import prepare_metadata_for_build_wheel

ROOT = Path(__file__).resolve().parents[2]

#: Of the Debian packages whose code the wheel holds, and the texts that those refer to.
LICENSES = {
    "LLVM": "/usr/share/doc/llvm-22-dev/copyright",
    "LLD": "/usr/share/doc/liblld-22-dev/copyright",
    "MLIR": "/usr/share/doc/libmlir-22-dev/copyright",
    "fmt": "/usr/share/doc/libfmt-dev/copyright",
    "libgomp": "/usr/share/doc/libgomp1/copyright",
    "ONNX": "/usr/share/doc/libonnx-dev/copyright",
    "protobuf": "/usr/share/doc/libprotobuf-dev/copyright",
    "zstd": "/usr/share/doc/libzstd-dev/copyright",
    "Apache-2.0": "/usr/share/common-licenses/Apache-2.0",
    "GPL-3": "/usr/share/common-licenses/GPL-3",
}


def run(*command: str | Path) -> None:
    # auditwheel looks for patchelf, which is installed beside this interpreter.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PATH": path})


def add_metadata(tree: Path) -> None:
    """Adds what `pip install .` would say of the package, and the licences."""
    with contextlib.chdir(ROOT):
        settings = {"wheel.cmake": "false", "wheel.platlib": "true"}
        folder = tree / prepare_metadata_for_build_wheel(str(tree), settings) / "licenses/bundled"
    folder.mkdir(parents=True)
    for name, path in LICENSES.items():
        shutil.copyfile(path, folder / name)
    nanobind = {file.name: file for file in importlib.metadata.files("nanobind") or ()}
    (folder / "nanobind").write_text(nanobind["LICENSE"].read_text())
    (folder / "robin-map").write_text(nanobind["robin_map.h"].read_text().partition("#ifndef")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    if missing := [path for path in LICENSES.values() if not Path(path).exists()]:
        sys.exit(f"{parser.prog}: error: the wheel needs Debian's licence file {missing[0]}")
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "lib/Bindings/attnc", tree / "attnc", ignore=ignore)
        run(
            "cmake", "--install", arguments.build, "--component=python", "--strip", "--prefix", tree
        )
        add_metadata(tree)
        run("wheel", "pack", tree, "--dest-dir", scratch)
        # This bundles the small shared libraries, and finds the oldest glibc that will do.
        run("auditwheel", "repair", *Path(scratch).glob("*.whl"), "--wheel-dir", arguments.output)


if __name__ == "__main__":
    main()
