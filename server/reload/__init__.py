"""Changing the models of a server that is running."""
