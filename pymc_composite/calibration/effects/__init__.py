"""H and J for a model that has random effects or smooths, or that otherwise needs its prior.

Such a likelihood has no useful maximum of its own. Given the declared dependence, each free
variable is one of three kinds:

- *Nested* effects each lie within one cluster, as patients' intercepts do when the clusters are
  patients. With their prior they are part of the likelihood, and are integrated out of it.
- *Shared* effects are informed by several clusters, as a spline's weights are.
- *Global* parameters are the coefficients, σ, and the sds and correlations of the nested effects.

Among the last, a *scale* is any parameter with a transform, such as σ, and a *spread* is an sd or a
correlation of the nested effects, such as τ.

1. Sort the variables. `joint` evaluates the model's log density term by term, so that nothing else
   here needs to know its family. `roles` finds each variable's kind, and `blocks` finds which
   nested effects occur in the same terms. `problem` gathers these for one data set.
   `interacting` finds the effects that risk sets would hide.
2. Estimate H and J, of the likelihood that is left when `marginal` has integrated out the nested
   effects. With no shared effects, `nested` does so at the mode that `peak` finds. Otherwise
   `shared` does so at the mean of a `pilot` run of NUTS, along the `directions` that the data
   inform.
3. Report. Either route gives a `fit`, which holds the adjustment and the errors that it aims at.
"""
