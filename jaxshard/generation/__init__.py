"""Decoding loops and sampling."""
