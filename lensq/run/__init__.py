"""The driver behind `lensq run`."""
