"""The shared decoder and towers, and one file for each family."""
