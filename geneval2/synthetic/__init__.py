"""Generated prompts in GenEval 2's grammar, and synthetic images whose true answers are known."""
