"""Planning the memory for a judge, and loading its weights or streaming them from disk."""
