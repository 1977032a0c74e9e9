"""From a JSON Schema to token masks."""
