import os

import lit.formats

config.name = "attnc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(config.attn_build_dir, "test")
config.substitutions.append(("%python", config.python))
config.environment["PATH"] = os.pathsep.join(
    [os.path.join(config.attn_build_dir, "bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
