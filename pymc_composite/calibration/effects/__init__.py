"""Calibrate a model that has random effects or smooths, or that otherwise needs its prior.

Given the declared dependence, a free variable is one of three kinds:

- *nested* effects, each of which lies within one cluster. They are part of the likelihood, with
  their prior, and are integrated out of it;
- *shared* effects, which several clusters inform, such as a spline's weights;
- *global* parameters: coefficients, σ, and the sds and correlations of the nested effects.

`joint` gives the model's log density term by term, and nothing else here knows what family it has.
`roles` sorts the variables, `blocks` finds which nested effects meet, and `marginal` integrates
them out. Then there are two routes:

- `nested`, for a model with no shared effects: a `search` for the `peak`, and its `variability`;
- `shared`, for any other: a `pilot`, and J in all `directions`.

Either gives a `fit`, which holds the `stretch` and the errors that it aims at.
"""
