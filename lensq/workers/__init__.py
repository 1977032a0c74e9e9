"""The inference worker: claims work, prepares it and feeds the engine."""
