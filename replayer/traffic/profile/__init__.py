"""What traffic looks like: the figures of `replayer profile`, from a trace or a history. No I/O."""
