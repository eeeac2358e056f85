"""Reads the machine code (SASS) of CUDA kernels, and steps a warp through it without a GPU."""
