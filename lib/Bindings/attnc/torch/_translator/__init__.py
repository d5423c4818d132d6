"""The translator from PyTorch to the compiler's graph level.

`tracing` records a function as ATen ops, with the help of `spellings` and `decompositions`.
`graph` writes them as MLIR, by the rules in `pointwise`, `views`, `indexing` and `reductions`.
"""
