"""Background tasks, which Celery runs."""
