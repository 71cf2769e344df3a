"""Ordinary differential equations, after `scipy.integrate`. A solution is one native call."""

from pullback.integrate._ivp import OdeResult, solve_ivp

__all__ = ["OdeResult", "solve_ivp"]
