from replayer.cli.options import STEPS, flag

SEARCH = (
    flag("scale_by", str, "AXIS", "What to raise: time (default), amplify, peak, input, output, length, concurrency."),
    flag("effort", str, "quick|standard|thorough", "Sets the default budget: 5m, 10m or 1h."),
    flag("budget", str, "DURATION", "End within this long, with the best answer so far. Default: 10m."),
    flag("rates", list[str], "R,R,...", "Try only these levels."),
    *STEPS,
    flag("max_rate", float, "R", "Never offer more than R requests/s."),
    flag("headroom", str, "SHARE", "What the watermark keeps spare. Default: 20%."),
)
