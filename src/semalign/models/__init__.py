"""The networks that methods are made of."""
