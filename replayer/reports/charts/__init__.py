"""Pictures of results: Altair charts, rendered offline."""
