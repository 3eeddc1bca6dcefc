"""From one replica's curve to a fleet: its size, its cost and how it scales. No I/O."""
