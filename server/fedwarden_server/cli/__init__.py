"""The coordinator's and the operator's commands."""
