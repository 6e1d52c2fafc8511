"""Tasks of one text and one answer, from a table."""
