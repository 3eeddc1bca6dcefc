"""The result folder: its manifest, rows and steps."""
