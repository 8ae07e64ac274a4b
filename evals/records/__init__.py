"""Stored results, as typed records and as files. Every other subpackage builds on this one."""
