"""Reports. Each is a list of blocks, rendered as terminal text, Markdown and HTML."""
