"""Programs that use lensq."""
