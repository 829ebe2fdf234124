"""The odds between hypotheses, from an integral for each side of each ratio."""
