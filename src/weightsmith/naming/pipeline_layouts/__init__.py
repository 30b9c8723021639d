"""Layouts: reversible tables from a model's tensors to numbered pipeline layers and tensor-parallel shards.

The YAML files here are the built-in ones. docs/layouts.md specifies the format.
"""
