"""Each family's image processor: how an image is resized and cut, and which tokens it takes."""
