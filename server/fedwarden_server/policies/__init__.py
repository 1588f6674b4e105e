"""Policies turn findings into changes of standing. One policy per file."""
