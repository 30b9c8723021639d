"""Giving a model the tokenizer of another, which is called the donor."""
