"""Model cards: what an input's README.md says of its origin and licence, and the README.md of a result."""

CARD = "README.md"
