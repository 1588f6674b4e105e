"""Trains with an unchanged Flower app, which runs in a child process with its own interpreter."""
