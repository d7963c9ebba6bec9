"""The benchmark: check first, time second."""
