"""A Document, its renderers for the terminal, HTML and Markdown, and the chart kit."""
