"""A folder of compiled kernels that checks and times itself on a GPU."""
