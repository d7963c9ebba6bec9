"""Plan a call once, then replay it. docs/development.md follows a call through these files."""
