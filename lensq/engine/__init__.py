"""Prompts in, answers out. The engine knows nothing of jobs."""
