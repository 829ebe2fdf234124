"""The integral of a density, by estimators that share one signature and one kind of result."""
