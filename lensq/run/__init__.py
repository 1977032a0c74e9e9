"""The driver behind `lensq run`. Nothing here prints, exits or handles signals."""
