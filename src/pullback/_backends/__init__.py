"""The back ends, which run programs, and the choice between them."""
