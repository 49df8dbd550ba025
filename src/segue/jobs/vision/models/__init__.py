"""Models made of a backbone, a decoder and a head."""
