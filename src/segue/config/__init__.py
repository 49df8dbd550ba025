"""From files and overrides to checked settings: read, merge, interpolate, check. Imports no torch of its own."""
