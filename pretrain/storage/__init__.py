"""Files: atomic writes, locks, text and what ships with the package."""
