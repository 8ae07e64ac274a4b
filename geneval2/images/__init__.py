"""Loading images for a judge, matching supplied images to their prompts, and validating them."""
