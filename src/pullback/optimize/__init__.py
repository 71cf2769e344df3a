"""Roots, fixed points and minima, after `scipy.optimize`. Each solver is one native call.

The function may close over tensors that are being differentiated, or take them as `args`. The
solution's derivative is the implicit one, at every order, and does not depend on the start.
"""

from pullback.optimize._solvers import OptimizeResult, fixed_point, least_squares, minimize, root

__all__ = ["OptimizeResult", "fixed_point", "least_squares", "minimize", "root"]
