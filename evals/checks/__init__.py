"""The statistical decisions behind the commands. Each function takes runs and returns a record."""
