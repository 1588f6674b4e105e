"""`fedwarden bench converge`: the wall time to a test score, compared with Flower."""
