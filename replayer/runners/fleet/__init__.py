"""A fleet of simulated replicas behind a router, in virtual time."""
