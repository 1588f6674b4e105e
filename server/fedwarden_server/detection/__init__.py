"""Detectors, one per module: each maps a round's measurements to one finding per client."""
