"""Fixed effects, and any other parameters that the clusters cannot check.

A sandwich compares the clusters' scores. Along a direction that one cluster alone informs, as its
own dummy is, every score is 0 at the maximum, and the sandwich would give an error of 0. So such
directions are set aside, and J is estimated for the profile likelihood of the rest. There are two
ways to find them:

- An effect by index, such as ``a[firm]``, is recognised by `indexed`. `absorb` maximises it out
  with sparse algebra, so that it may have any number of levels, and leaves a small likelihood.
- `lone` searches a small likelihood, in which the effects may take any form: the columns of a
  design matrix, say, or a moderator that one study alone has.

`incidental` measures what fitting so many effects does to the other parameters.
"""
