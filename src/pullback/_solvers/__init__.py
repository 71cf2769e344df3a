"""What the solvers share: pure functions, implicit derivatives, and Krylov methods."""
