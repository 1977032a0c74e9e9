"""Watched folders in S3."""
