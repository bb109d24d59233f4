"""Fitting any marginal likelihood: the parts that `fit_mll` and the searches share."""
