"""Searching for the numbers in an expression or a recipe that give the best model."""
