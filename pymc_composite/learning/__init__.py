"""The classifier: clues fitted to the columns of a table, and pooled with learned weights.

Start at `classifier`. Pickled classifiers name the modules that define their classes, so those
keep their names. scikit-learn is imported only when the classifier is first used.
"""
