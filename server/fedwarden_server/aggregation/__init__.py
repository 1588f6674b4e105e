"""Computes the next model from weighted updates. One aggregation rule per file."""
