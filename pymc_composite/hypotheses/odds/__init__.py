"""The odds between hypotheses, from an integral over ψ for each side of each ratio.

`hypothesis_odds` is the entry point. `plan` lists the integrals, `ratios` estimates and pairs them,
and `execution` runs them here or on workers. `table` gathers the numbers that `result` shows.
"""
