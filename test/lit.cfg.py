import platform
import shutil
import subprocess
from os import environ, pathsep
from pathlib import Path

import lit.formats

source = Path(__file__).resolve().parent.parent
build = Path(config.attn_build_dir)

config.name = "attnc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".py", ".test"]
config.excludes = ["Inputs", "lit.cfg.py"]
config.test_source_root = str(source / "test")
config.test_exec_root = str(build / "test")

config.environment.update(
    PATH=pathsep.join([str(build / "bin"), config.llvm_tools_dir, environ["PATH"]]),
    PYTHONPATH=str(source / "tools"),
    # glibc then overwrites memory as it is handed out and freed, so a stale read shows.
    MALLOC_PERTURB_="127",
    OPENBLAS_NUM_THREADS="1",
    # Tests run side by side, so idle threads must not spin.
    OMP_WAIT_POLICY="passive",
)
# What a program that is not sanitised needs in order to load a library that is.
config.preload = {}
if config.sanitizer_runtime:
    # A report aborts, so that it cannot pass for an expected error. MLIR's
    # libraries are not sanitised, and would not undo our side's poisoning.
    options = "abort_on_error=1:allow_user_poisoning=0:allocator_may_return_null=1"
    options += ":verify_asan_link_order=0"  # tests preload libraries of their own
    config.environment.update(ASAN_OPTIONS=options, UBSAN_OPTIONS="abort_on_error=1")
    config.preload.update(
        LD_PRELOAD=f"{config.sanitizer_runtime}:libstdc++.so.6",
        ASAN_OPTIONS=f"{options}:detect_leaks=0",
    )
    config.available_features.add("sanitizers")
preload = " ".join(["env", *map("=".join, config.preload.items())])

# These come before lit's own, so %simulate is not read as %s.
config.substitutions += [
    ("%python", config.python),
    ("%pytest", f"{config.python} -B -m pytest -q -p no:cacheprovider"),
    ("%{dsl}", f"-std=c++20 -Wall -Wextra -Werror -I{source}/include"),
    ("%{build}", str(build)),
    ("%{llvm}", str(Path(config.llvm_tools_dir).parent)),
    ("%root", str(source)),
    ("%numerical", f"{config.python} {source}/test/Numerical/Inputs/numerical.py"),
    ("%layers", f"{config.python} {source}/test/Numerical/Inputs/layer_checks.py"),
    ("%preload", preload),
    ("%simulate", f"{preload} LD_LIBRARY_PATH={build}/simulator"),
]

config.available_features.add(platform.machine())
config.available_features.update(
    {"avx2", "amx_tile"} & set(Path("/proc/cpuinfo").read_text().split())
)
tools = ["ptxas", "cuobjdump", "nvdisasm", "qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc"]
tools += ["dpkg-shlibdeps", "clang-22"]
config.available_features.update(filter(shutil.which, tools))
find_torch = "import importlib.util as u; raise SystemExit(not u.find_spec('torch'))"
if subprocess.run([config.python, "-c", find_torch]).returncode == 0:
    config.available_features.add("torch")
if config.has_python_package:
    config.available_features.add("python-package")
# These take minutes, or download a model.
if lit_config.params.get("large"):
    config.available_features.add("large")
    config.environment.update({name: environ[name] for name in environ if name.startswith("HF_")})
