"""Benchmarks of Fedwarden against baselines."""
