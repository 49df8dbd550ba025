"""Radiance fields, built on the public interface alone."""
