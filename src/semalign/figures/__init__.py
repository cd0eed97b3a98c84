"""Figures and HTML pages: the paper's figures for `visualize`, and the review pages of `suggest` and `audit`."""
