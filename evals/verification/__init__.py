"""The checks of `evals.verify`. They treat a run directory as untrusted input, and never write to it."""
