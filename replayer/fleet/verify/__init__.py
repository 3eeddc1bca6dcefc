"""`size --verify`: the fewest simulated replicas that meet the SLO, for each design of the fleet."""
