"""Measures updates once for all detectors, in a worker process separate from the coordinator."""
