"""The lessons' exercises: handing them out, checking them, and saying what went wrong."""
