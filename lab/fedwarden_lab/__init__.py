"""Attacks, the demo, the simulator, experiments and benchmarks."""
