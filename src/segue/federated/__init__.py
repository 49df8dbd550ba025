"""Simulated federations. A round is a step of the ordinary loop, and each client runs that loop inside it."""
