"""Talking to a server: finding out what it is, and sending a plan at it on time."""
