"""Preparing a model for the folder format of another framework."""
