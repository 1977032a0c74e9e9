"""Durable bytes under keys, in S3 or a folder."""
