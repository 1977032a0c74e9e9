"""The readers of each format. Those of PDF, TIFF and HEIF have a context manager `pages`."""
