"""Graph edits, one to a file."""
