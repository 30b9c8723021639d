"""Changes to one model that need no arithmetic."""
