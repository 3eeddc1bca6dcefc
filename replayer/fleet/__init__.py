"""From one replica's capacity to a fleet: its size, its cost and how it scales."""
