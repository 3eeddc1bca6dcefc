"""From saved rows to figures and verdicts. No I/O."""
