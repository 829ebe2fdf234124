"""Tables, labels and files: users' data on their way in, and results on their way to disk."""
