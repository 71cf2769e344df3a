"""The operators and NumPy-style methods of a tensor."""


class Methods:
    pass
