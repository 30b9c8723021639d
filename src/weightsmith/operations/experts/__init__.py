"""Building a mixture of experts from the MLPs of dense models, by a config in mergekit-moe's language."""
