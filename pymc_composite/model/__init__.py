"""What users declare in a model: clues, their pool, and the record of both."""
