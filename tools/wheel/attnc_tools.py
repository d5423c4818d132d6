"""The console scripts. They are outside the package, whose import a tool need not wait for."""

import os
import signal
import sys
from functools import partial
from pathlib import Path


def _become(tool: str) -> None:
    # Python ignores these, and the tool would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    path = Path(__file__).parent / "attnc" / "bin" / tool
    os.execv(path, [str(path), *sys.argv[1:]])


attn_compile = partial(_become, "attn-compile")
attn_lsp_server = partial(_become, "attn-lsp-server")
attn_opt = partial(_become, "attn-opt")
attn_run = partial(_become, "attn-run")
attn_translate = partial(_become, "attn-translate")
