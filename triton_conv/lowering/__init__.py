"""Every rank, the transpose and the gradients, in terms of the 2-D kernels."""
