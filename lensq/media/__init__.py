"""From a file to the pictures that a person would see."""
