"""What every other folder builds on: the problem, its number formats, and its accuracy."""
