"""Derivatives through degenerate decompositions, as limits from nearby points.

Where values repeat, the derivative of a loss has terms of the form 0 / 0, which no rule for the
decomposition alone can find. So `guard` makes each derivative test its hazards, and fall back on
`extrapolation`. That runs the whole derivative, as rewritten by `trials`, at points where
`perturbation` has split the values. See docs/spectra.md.
"""
