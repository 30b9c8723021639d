"""A tokenizer, its chat templates and its stop tokens, between their files and GGUF's keys."""
