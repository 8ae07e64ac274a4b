"""Text-to-image sampling: the solver, the pipeline, and the code of a diffusers export."""
