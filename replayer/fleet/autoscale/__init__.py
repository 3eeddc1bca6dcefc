"""A scaling policy: derived from the plan, written as configuration, and replayed."""
