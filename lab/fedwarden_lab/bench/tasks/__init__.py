"""`fedwarden bench tasks`: the default defence against its targets, on a fixed suite of tasks."""
