"""The measurements behind the docs that the benchmark command does not make."""
