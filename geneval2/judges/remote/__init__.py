"""Judges in another process: the HTTP client for all servers, and the client of `geneval2.serve`."""
