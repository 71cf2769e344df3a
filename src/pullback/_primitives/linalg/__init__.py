"""Factorisations and solvers, each with all its rules."""
