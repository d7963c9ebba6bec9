"""Scripts for maintainers; not installed. Run them from the checkout with `python -m`."""
