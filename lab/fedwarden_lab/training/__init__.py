"""Local training, and a flat representation of weights for attacks."""
