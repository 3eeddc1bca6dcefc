"""A simulated vLLM replica: its hardware, its scheduler, and an HTTP server in front of them."""
