"""Filling the pages and drawing the figures, from the source and the measured results."""
