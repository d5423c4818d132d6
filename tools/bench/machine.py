"""The CPU that generated code may assume."""

import os

#: `tools/dev bench --avx2` sets it, and also hides AVX-512 from the peers.
MCPU = os.environ.get("ATTN_BENCH_CPU", "native")
