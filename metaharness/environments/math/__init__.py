"""`math:SOURCE`: problems whose answers math-verify grades, with a corpus to retrieve from."""
