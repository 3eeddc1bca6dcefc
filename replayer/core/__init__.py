"""The types that every other package shares, and how they are stored."""
