"""What a job is, and its life from submit to result."""
