"""Measurements of replayer itself. Each module is a command: python -m benchmarks.NAME."""
