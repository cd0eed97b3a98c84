"""The paper's figures for any run, and the page that gathers them."""
