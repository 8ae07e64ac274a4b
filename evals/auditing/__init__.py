"""The parts of `evals.audit`: drawing questions, reading labels, and correcting a run's scores with them."""
