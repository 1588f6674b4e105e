"""Metrics, health and the dashboard, over HTTP."""
