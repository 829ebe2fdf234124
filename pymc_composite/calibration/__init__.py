"""Sandwich errors for a composite likelihood, and posteriors that have their width.

For a true likelihood, minus the Hessian H equals the variance J of the score. For a composite or
misspecified one it does not, and the estimate has the covariance H⁻¹JH⁻¹ where the posterior has
H⁻¹. The work has three steps.

1. Sort the variables. `likelihood` separates the likelihood from the prior, `units` splits it into
   the rows whose scores are compared, and `effects.roles` finds any random effects.
2. Estimate H and J. `dependence` turns `clusters`, or another description of the data, into an
   estimator of J, with `surveys` for designs and `locations` for series and places. `analyse` has
   `curvature` find the maximum and H, has `fixed` deal with any fixed effects, and applies that
   estimator. `sandwich` holds the result, which `leverage` and `scales` correct for few clusters.
   For a model with random effects, `effects` does this step.
3. Adjust. `sandwich_fit` finds the map, `adjustment` makes the calibrated model, and `record` says
   what was done to it.

The entry points are in `godambe`, which stops after step 2, and in `calibrate`. Both report a
`result.Godambe`, on which `inference` and `comparison` build tests and CLIC. It looks names up in a
`catalogue`, and takes the errors of derived quantities from `delta`. `draws` checks or corrects
draws that already exist, and `own_record` reads draws that an earlier release calibrated.
"""
