"""Batched, differentiable convex quadratic programs."""
