"""From a scenario and its traces to a plan of requests."""
