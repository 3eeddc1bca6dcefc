"""The commands, as functions. Their keyword arguments are the command line's flags."""
