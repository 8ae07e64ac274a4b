"""Judges on vLLM: an engine in this process, or a server."""
