"""Replay real traffic at an OpenAI-compatible LLM server and find its capacity."""
