"""The parts that model families are made of."""
