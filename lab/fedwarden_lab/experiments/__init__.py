"""Resumable sets of simulations, and their result tables."""
