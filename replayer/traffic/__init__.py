"""What recorded traffic looks like, and whether it has changed. No I/O."""
