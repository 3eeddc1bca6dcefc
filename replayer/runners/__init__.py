"""A Plan to a Run: in this process, on workers or in virtual time."""
