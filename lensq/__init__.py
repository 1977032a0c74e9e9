"""Vision-language models over images, in bulk."""
