"""Bridges to other frameworks. Nothing below this package knows of them."""
