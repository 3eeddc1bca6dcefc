"""Images and audio: encoded once before the clock starts, and made different for each request."""
