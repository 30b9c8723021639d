"""Quantised encodings of one tensor's values. They know nothing of files or models."""
