"""Putting several models side by side: their tensors by name, their rows by token, and their side files."""
