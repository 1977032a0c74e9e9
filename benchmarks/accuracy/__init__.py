"""How often the natural call is right, beside prompts that were written and tuned for each task."""
