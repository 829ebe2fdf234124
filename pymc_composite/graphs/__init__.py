"""Factor graphs over discrete variables: elimination, and belief propagation."""
