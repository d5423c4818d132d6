"""Runs plain PyTorch code as kernels: `attnc.jit`, and the back end of `torch.compile`.

A call is taken apart into leaves (`trees`, `surroundings`) and traced (`capture`). The trace is cut
into kernels (`partition`, `backend`), and a new graph calls them (`plan`, `program`).
"""
