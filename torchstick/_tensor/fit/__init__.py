"""The fit of a sum of tensors: search for sets of predictors, refine them by backfitting, and average."""
