"""The concurrent parts of the coordinator, which drive the engine from timers and sessions."""
