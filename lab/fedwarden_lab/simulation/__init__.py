"""A federation in one process. The entry point is `simulator.simulate`."""
