"""How many workers each model should have."""
