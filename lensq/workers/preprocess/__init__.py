"""The preprocessor process: it decodes images and builds prompts."""
