"""Sandwich errors for a composite likelihood, and posteriors that have their width.

For a true likelihood, minus the Hessian H equals the variance J of the score. For a composite or
misspecified one it does not, and the estimate has the covariance H⁻¹JH⁻¹ where the posterior has
H⁻¹. The work has three steps.

1. Sort the variables. `likelihood` separates the likelihood from the prior, `units` splits it into
   the rows whose scores are compared, and `effects.roles` finds any random effects.
2. Estimate H and J. `curvature` finds the maximum and H. `dependence` turns `clusters`, or another
   description of the data, into an estimator of J, with `locations` for series and places.
   `sandwich` applies that estimator, and `leverage` and `scales` correct it for few clusters. For a
   model with random effects, `effects` does this step.
3. Adjust. `adjustment` makes the calibrated model, and `record` says what was done to it.

The entry points are in `godambe`, which stops after step 2, and in `calibrate`. Both report a
`result.Godambe`, on which `inference` and `comparison` build tests and CLIC. `draws` checks or
corrects draws that already exist, and `own_record` reads draws that an earlier release calibrated.
"""
