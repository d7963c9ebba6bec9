"""How PyTorch reaches the kernels: calls, operators, autograd, and whole models."""
