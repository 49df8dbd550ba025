"""Optical flow and disparity, built on the public interface alone."""
