"""Tokenizing conversations, with labels on the assistant's turns."""
