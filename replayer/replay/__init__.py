"""What happens at this load? The commands run, stress and report."""
